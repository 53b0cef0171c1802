defaults:
  - costs_schema
  - common
  - target: null
  - head: eagle3
  - decode: chain
  - _self_
  - experiment: null
