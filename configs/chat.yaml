defaults:
  - chat_schema
  - common
  - target: null
  - decode: auto
  - _self_
  - experiment: null

decode:
  lookup: null
  max_new_tokens: 1024
