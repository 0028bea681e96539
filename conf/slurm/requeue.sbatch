#!/bin/bash
# Runs any vacetune command with one task for each GPU, and has it continue after a time limit or a preemption:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 conf/slurm/requeue.sbatch train ...
#SBATCH --job-name=vacetune
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so finds its folder again.
folder=("hydra.run.dir=outputs/slurm-$SLURM_JOB_ID")
[[ " $*" =~ \ (hydra.run.dir|resume)= ]] && folder=()

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 vacetune "$@" "${folder[@]}"
status=$?
# 128 + SIGUSR1: the time limit is near, and the job has saved.
if [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
