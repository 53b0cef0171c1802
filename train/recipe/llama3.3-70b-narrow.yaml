# @package _global_
# One target over 8 GPUs, under ddp.yaml. Never run: the settings are starting points for 80 GB cards.
out: runs/llama3.3-70b-narrow
target:
  name: meta-llama/Llama-3.3-70B-Instruct
  tensor_parallel: 8
head:
  draft_vocab_size: 32000
  hidden_size: 6144
  intermediate_size: 16384
data:
  max_length: 4096
  max_new_tokens: 1024
  batch_size: 256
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
  gradient_checkpointing: true
