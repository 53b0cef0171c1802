#!/usr/bin/env bash
# Several nodes. Run it on each, with `out` on a file system that they share:
#   NODES=2 NODE_RANK=0 MAIN_HOST=node0 train/launch/nodes.sh +recipe=llama3.1-8b data.path=chats.jsonl
set -euo pipefail
here=$(dirname "$0")
exec accelerate launch --config_file "${CONFIG:-$here/zero2.yaml}" \
  --num_machines "$NODES" --machine_rank "$NODE_RANK" --num_processes $((NODES * ${GPUS_PER_NODE:-8})) \
  --main_process_ip "$MAIN_HOST" --main_process_port "${MAIN_PORT:-29500}" --same_network \
  "$here/../train.py" "$@"
