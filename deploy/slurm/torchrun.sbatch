#!/bin/bash
# One torchrun on each node, requeued until it is done: sbatch torchrun.sbatch [ARGUMENTS]
#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
##SBATCH --gpus-per-node=4
#SBATCH --requeue
#SBATCH --open-mode=append

# Rank 0 requeues the job itself: torchrun does not pass a rank's exit code on.
export TRAINMON_REQUEUE=true

# Let Slurm's KillWait decide how long the last save may take. Before PyTorch 2.12, torchrun
# ignores this, and kills its ranks 30 s after SIGTERM.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}"

: "${RANKS_PER_NODE:=gpu}"  # one for each GPU, or a number
: "${HEAD_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"
: "${HEAD_ADDRESS:=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}"

# Outlive SIGTERM, so that srun stays until the ranks have saved.
trap : TERM

# Put your script in place of "-m trainmon demo". The inner shell reads each node's own number.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$RANKS_PER_NODE" \
    --master-addr="$HEAD_ADDRESS" --master-port="$HEAD_PORT" \
    -m trainmon demo "$@"
