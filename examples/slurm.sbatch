#!/bin/bash
# Trains across time limits and preemptions, and loses no step:
#
#     sbatch examples/slurm.sbatch examples/digits.py --backup /shared/backup
#
# The script must give `fit` a BackupAndRestore, whose folder all nodes see.

#SBATCH --nodes=1-2 --ntasks-per-node=2 --time=04:00:00
# Each task gets a SIGTERM this many seconds before the limit. Allow for a step and a backup.
#SBATCH --signal=TERM@120
# After a preemption or a node's failure, Slurm starts the job again, perhaps on fewer nodes.
#SBATCH --requeue --open-mode=append

# Only who knows this can join the job. srun passes it on to the tasks.
TFDIST_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export TFDIST_TOKEN

# If a task dies, the others need a moment to back up.
srun --kill-on-bad-exit=0 python "$@"
code=$?

# Slurm does not requeue a job at its time limit.
if [ "$code" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
