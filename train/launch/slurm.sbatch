#!/usr/bin/env bash
# From the repository's root: sbatch train/launch/slurm.sbatch +recipe=llama3.1-8b data.path=chats.jsonl
# Two minutes before the time limit the ranks get SIGTERM and save. Submit again to continue.
#SBATCH --job-name=drafthead
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
set -euo pipefail
MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MAIN_HOST NODES=$SLURM_NNODES GPUS_PER_NODE=$SLURM_GPUS_ON_NODE
srun bash -c 'NODE_RANK=$SLURM_NODEID exec train/launch/nodes.sh "$@"' _ "$@"
