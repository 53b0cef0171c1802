defaults:
  - export_schema
  - common
  - target: null
  - _self_
  - experiment: null
