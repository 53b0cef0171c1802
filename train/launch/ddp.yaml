# One node. Each rank holds the target and the head.
#   accelerate launch --config_file train/launch/ddp.yaml train/train.py +recipe=qwen3-8b data.path=chats.jsonl
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # train.precision sets it, and keeps the weights fp32
