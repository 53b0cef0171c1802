defaults:
  - demo_schema
  - common
  - target: null
  - head: eagle3
  - data: null
  - train: null
  - decode: auto
  - tracker: none
  - _self_
  - experiment: null

# Writing data takes as long as training, so the whole job fits in ten minutes on any machine.
train:
  minutes: 3.5
  evaluations: 5
data:
  max_new_tokens: 128
prompts:
  limit: 12
decode:
  max_new_tokens: 96
