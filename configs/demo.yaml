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

# Both phases run by the clock, so the job fits in ten minutes on slow machines too.
data:
  minutes: 5.5
  max_new_tokens: 128
  batch_size: 64
  shard_rows: 64
train:
  minutes: 2
  optimiser: muon
  unroll: 2
  evaluations: 5
prompts:
  limit: 12
decode:
  max_new_tokens: 96
