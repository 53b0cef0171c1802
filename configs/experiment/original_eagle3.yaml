# @package _global_
# EAGLE-3 without the 3.1 norms, which the original authors' code cannot load.
head:
  fc_norm: false
  norm_output: false
