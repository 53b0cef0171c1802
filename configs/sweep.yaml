defaults:
  - sweep_schema
  - common
  - target: null
  - head: eagle3
  - data: null
  - train: null
  - decode: chain
  - tracker: none
  - _self_
  - experiment: null
  - variant: null

# A point names its own folder under `out`, after its settings.
hydra:
  mode: MULTIRUN
  sweep:
    subdir: .
