defaults:
  - preview_schema
  - common
  - target: null
  - data: null
  - _self_
  - experiment: null
