# @package _global_
# The best head for SmolLM2-135M-Instruct in under an hour on 2 CPU cores, one rank to a core:
#   OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 train/train.py +recipe=smollm2-hour
out: runs/hour
data:
  limit: 7200
  minutes: 31
  heldout: 96
  batch_size: 36
  shard_rows: 256
train:
  minutes: 24
  batch_tokens: 1280
  optimiser: muon
  learning_rate: 8.0e-4
  unroll: 3
  unroll_start: 2
  evaluations: 3
