# One node, with gradients and optimiser state sharded. Needs the deepspeed extra.
#   accelerate launch --config_file train/launch/zero2.yaml train/train.py +recipe=llama3.1-8b data.path=chats.jsonl
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: "no"  # train.precision sets it, and keeps the weights fp32
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
