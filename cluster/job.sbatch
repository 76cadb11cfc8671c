#!/usr/bin/env bash
# Runs a command on workers on every node of the job, and again if the job is cut short:
#
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=16 --mem=200G --time=4:00:00 \
#     cluster/job.sbatch multigpu expm A.npy -o OUT.zarr --resume
#
# Options of launch.py, such as --interface ib0, go before the command.
#
#SBATCH --job-name=multigpu
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail

job=${SLURM_JOB_ID:?submit this script with sbatch}
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then # its plain number may stand for the whole array
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi
# Slurm runs a copy of this file, and remembers the original, in some versions with its arguments.
recipes=${MULTIGPU_RECIPES:-}
if [ -z "$recipes" ]; then
  submitted=$(squeue --noheader --jobs "$job" --format %o)
  recipes=$(dirname "${submitted%" $*"}")
fi
if [ ! -f "$recipes/launch.py" ]; then
  echo "multigpu: launch.py is not in $recipes; set MULTIGPU_RECIPES to the cluster folder" >&2
  exit 2
fi
restarts=${SLURM_RESTART_COUNT:-0}
most=${MULTIGPU_REQUEUES:-10}
if [[ ! $most =~ ^[0-9]+$ ]]; then
  echo "multigpu: MULTIGPU_REQUEUES must be a whole number, not '$most'" >&2
  exit 2
fi
backend=cuda
if [ -z "${SLURM_JOB_GPUS:-}${SLURM_GPUS_ON_NODE:-}" ]; then
  backend=cpu
  echo "multigpu: the job has no GPUs, so starting CPU workers" >&2
fi

requeue() {
  if [ "$restarts" -lt "$most" ]; then
    echo "multigpu: $1, so requeueing" >&2
    scontrol requeue "$job" || echo "multigpu: Slurm refused; submit the job again" >&2
  else
    echo "multigpu: $1; not requeueing after $restarts restarts" >&2
  fi
}
trap 'requeue "the time limit is near"' USR1
trap 'kill "$launcher" 2>/dev/null || true' TERM

"${MULTIGPU_PYTHON:-python3}" "$recipes/launch.py" --slurm --backend "$backend" "$@" &
launcher=$!
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher" || true; done # a signal ends a wait
wait "$launcher" && exit
status=$?

# Slurm requeues a job that it ends for pre-emption. With a grace time it stops the workers only,
# and would take our exit for a failure.
state=$(SLURM_TIME_FORMAT=standard squeue --noheader --jobs "$job" --Format State,PreemptTime) || true
if [[ $state =~ ^RUNNING\ +[0-9] ]]; then
  requeue "the job is pre-empted"
fi
exit "$status"
