# @package _global_
# How much of the speed-up is left under load?
hydra:
  sweeper:
    params:
      decode.batch_size: 1,4,16
