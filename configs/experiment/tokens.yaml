# @package _global_
# Acceptance length against training tokens, each run with a whole schedule of its own.
decode:
  depth: 5
hydra:
  sweeper:
    params:
      train.max_steps: 16,64,256
