#!/bin/bash
# One process on one node, requeued until it is done: sbatch train.sbatch [ARGUMENTS]
#SBATCH --job-name=train
#SBATCH --time=04:00:00
#SBATCH --cpus-per-task=4
##SBATCH --gpus=1
#SBATCH --requeue
#SBATCH --open-mode=append

# After its last save before the limit or a preemption, trainmon puts the job back in the queue.
export TRAINMON_REQUEUE=true

# Put your command here, and keep the exec: a shell would die of SIGTERM and end the job mid-save.
exec trainmon demo "$@"
