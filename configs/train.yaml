defaults:
  - train_schema
  - common
  - target: null
  - head: eagle3
  - data: null
  - train: null
  - tracker: none
  - _self_
  - experiment: null
