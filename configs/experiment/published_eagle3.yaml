# @package _global_
# The EAGLE-3 paper's recipe whole: its unroll and loss, a random output layer, AdamW and none of the 3.1 norms.
defaults:
  - original_eagle3
  - override /train: published
train:
  random_output: true
  optimiser: adamw
