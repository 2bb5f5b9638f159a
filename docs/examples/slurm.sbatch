#!/bin/bash
# Runs a training command until it has finished, over as many time limits and pre-emptions as that takes.
#
#   sbatch slurm.sbatch python plain_loop.py REMOTE
#   sbatch slurm.sbatch casckpt run out ckpt --remote REMOTE -- python train.py
#
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun "$@"  # Slurm sends the warning only to what srun has started.
code=$?

# After a pre-emption Slurm requeues the job by itself, but not after a warning.
# A Run ends with 143, and `casckpt run` with 138 if its trainer has died of SIGUSR1.
if [ $code = 143 ] || [ $code = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
