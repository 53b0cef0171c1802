defaults:
  - serve_schema
  - common
  - target: null
  - decode: auto
  - _self_
  - experiment: null

decode:
  batch_size: 16
  lookup: null
  max_new_tokens: 1024
