defaults:
  - eval_schema
  - common
  - target: null
  - decode: auto
  - _self_
  - experiment: null
