defaults:
  - chat_schema
  - common
  - target: null
  - decode: auto
  - _self_
  - experiment: null

decode:
  max_new_tokens: 1024
