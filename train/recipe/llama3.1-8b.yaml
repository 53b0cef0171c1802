# @package _global_
# One copy of the target a GPU. Never run: the settings are starting points for 80 GB cards.
out: runs/llama3.1-8b
target:
  name: meta-llama/Llama-3.1-8B-Instruct
head:
  draft_vocab_size: 32000
data:
  max_length: 4096
  max_new_tokens: 1024
  batch_size: 128
  shard_rows: 512
  heldout: 128
train:
  epochs: 10
  batch_tokens: 4096
  unroll: 7
  learning_rate: 1.0e-4
  clip: 0.5
  evaluations: 50
  save_minutes: 30
