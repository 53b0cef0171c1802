# @package _global_
# Acceptance length against training tokens, each run with a whole schedule of its own.
train:
  evaluations: 1
hydra:
  sweeper:
    params:
      train.max_steps: 12,48,192
