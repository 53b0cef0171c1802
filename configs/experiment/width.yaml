# @package _global_
# What does a narrower head cost in acceptance, and buy in speed? Full, 2/3 and 1/3 width at equal training tokens.
train:
  max_steps: 120
  evaluations: 1
decode:
  depth: 3
hydra:
  sweeper:
    params:
      head: eagle3,eagle1
      head.hidden_size: 576,384,192
