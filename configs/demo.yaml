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

# Writing data and training both run by the clock, so a slower machine gets a weaker head, not a longer wait.
writing: 1.5
data:
  max_new_tokens: 128
  batch_size: 36
  shard_rows: 108
train:
  minutes: 3
  optimiser: muon
  evaluations: 5
prompts:
  limit: 12
decode:
  max_new_tokens: 96
