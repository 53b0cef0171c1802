# @package _global_
# Which parts of the recipe matter at equal wall-clock time? Each file in variant/ changes one thing in this baseline.
head:
  draft_vocab_size: 8192
  fc_norm: true
  norm_output: true
train:
  minutes: 2
  evaluations: 1
  optimiser: muon
  unroll: 3
  learning_rate: 1.736e-3
hydra:
  sweeper:
    params:
      variant: glob(*)
