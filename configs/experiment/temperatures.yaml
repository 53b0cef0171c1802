# @package _global_
# Greedy against sampled decoding.
hydra:
  sweeper:
    params:
      decode.temperature: 0,1
