#!/usr/bin/env bash
# job.sbatch and slurm_cluster.py under a real Slurm of two nodes, with CPU workers.
# shellcheck source=cluster/checks/sandbox.sh
. "$(dirname "$0")/sandbox.sh"
needs munged mungekey slurmctld slurmd sbatch
enter_sandbox

mkdir -p /run/munge /run/slurm/state
mungekey --create --keyfile /run/slurm/munge.key
munged --key-file /run/slurm/munge.key --log-file "$work/munge.log" --seed-file /run/slurm/seed
export SLURM_CONF=/run/slurm/slurm.conf
echo "CgroupPlugin=cgroup/v1" >/run/slurm/cgroup.conf # unused, and unlike v2 it needs no systemd
for n in 0 1; do mknod /run/slurm/gpu$n c 1 $((3 + 2 * n)); done # null and zero stand in for GPUs
echo "Name=gpu File=/run/slurm/gpu[0-1]" >/run/slurm/gres.conf
cat >$SLURM_CONF <<EOF
ClusterName=check
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=2000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node[1-2] CPUs=2 RealMemory=4000 Gres=gpu:2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
slurmctld -D &>slurmctld.log &
for host in node1 node2; do on "$host" slurmd -D &>"$host.log" & done
idle() { [ "$(sinfo --noheader --partition normal --states idle --format %D)" = 2 ]; }
eventually 60 idle

submit() {
  rm -f job.log
  job=$(sbatch --parsable --output job.log --cpus-per-task 2 "$@")
}
is() { scontrol show job "$job" | grep -qE "$1"; }
ends() {
  eventually 300 is "JobState=(COMPLETED|FAILED|CANCELLED|TIMEOUT)"
  is "JobState=$1" || fail "job $job is not $1: $(scontrol show job "$job")"
  nothing_left
}
script="$recipes/job.sbatch"

submit "$script" multigpu solve "my a.npy" -o "my x.npy"
ends COMPLETED
solved "my x.npy"
says job.log "2 cpu workers have joined tls://127.0.0.1:"
passed "sbatch: multigpu solve on one node, on loopback"

submit --nodes 2 "$script" --workers 1 python3 "$probe" node1 node2
ends COMPLETED
says job.log "probe passed on tls://192.0.2.1:"
passed "sbatch: a solve on two nodes; every port refuses a client without the key"

salloc --nodelist node1 "$PYTHON" "$recipes/launch.py" --slurm --backend cpu --workers 2 \
  "$PYTHON" "$probe" node1 node1 &>salloc.log || fail "salloc"
says salloc.log "probe passed on tls://192.0.2.10:"
nothing_left
passed "salloc: the scheduler stays on the submitting host"

cp "$script" copy.sbatch
MULTIGPU_RECIPES=$recipes submit copy.sbatch python3 -c 'import distributed, sys
limits = distributed.Client().run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
print("memory", sum(limits.values()) // 2**20)
sys.exit(7)'
ends FAILED
is "ExitCode=7:0" || fail "the command's status was lost"
says job.log "memory 2000"
passed "sbatch: a copy of the script runs; the workers share the job's memory; a failure is final"

cat >report.sh <<'EOF'
#!/bin/sh
echo "$(hostname) has GPUs $CUDA_VISIBLE_DEVICES for $4"
sleep 2
EOF
chmod +x report.sh
submit --nodes 2 --gpus-per-node 2 "$script" --python "$work/report.sh" true
ends FAILED
for host in node1 node2; do says job.log "$host has GPUs 0,1 for --backend=cuda"; done
passed "sbatch: in a job with GPUs, each node is asked for CUDA workers and given all its GPUs"

# Its first run waits to be cut short, and a later one solves.
cat >twice.sh <<'EOF'
[ -n "${SLURM_RESTART_COUNT:-}" ] || { touch "started-$SLURM_JOB_ID"; sleep 600; }
exec multigpu solve "my a.npy" -o "x-$SLURM_JOB_ID.npy" --scheduler "$DASK_SCHEDULER_ADDRESS"
EOF
begin() {
  submit --nodelist node1 "$@" "$script" --workers 1 sh twice.sh
  eventually 120 test -e "started-$job"
}
ends_at_second_try() {
  ends COMPLETED
  is "Restarts=1" || fail "job $job was not requeued once"
  [ "$(grep -c "have joined" job.log)" = 2 ] || fail "the log does not hold both runs"
  solved "x-$job.npy"
}
for partition in normal graceful; do
  begin --partition $partition
  sbatch --quiet --partition urgent --nodelist node1 --exclusive --output /dev/null --wrap true
  ends_at_second_try
  passed "sbatch: a job pre-empted in the $partition partition is requeued, and finishes"
done

begin --time 10 --array 3
scontrol update "JobId=$job" TimeLimit=2
ends_at_second_try
says job.log "the time limit is near, so requeueing"
passed "sbatch: an array task near its time limit requeues itself, and finishes"

MULTIGPU_REQUEUES=0 begin
scancel --batch --signal USR1 "$job"
eventually 30 grep "not requeueing" job.log
scancel "$job"
ends CANCELLED
is "Restarts=0" || fail "a cancelled job was requeued"
passed "sbatch: MULTIGPU_REQUEUES is obeyed, and scancel is final"

cat >notebook.py <<'EOF'
import sys

sys.path += [sys.argv[1], f"{sys.argv[1]}/checks"]
import cloudpickle, probe
from slurm_cluster import SlurmWorkers

import multigpu as mg

cloudpickle.register_pickle_by_value(probe)
folders = {"log_directory": "worker logs", "local_directory": "spilled data"}
with SlurmWorkers(2, cores=2, memory="2GB", backend="cpu", **folders) as jobs:
    jobs.scale(jobs=2)
    with mg.connect(jobs) as cluster:
        probe.check(cluster, ["node1", "node1", "node2", "node2"])
EOF
"$PYTHON" notebook.py "$recipes" &>notebook.log || fail "dask-jobqueue: $(cat worker\ logs/*)"
eventually 60 idle
nothing_left
[ "$(find "worker logs" -name '*.out' | wc -l)" = 2 ] || fail "the jobs' logs are missing"
passed "dask-jobqueue: a solve on two jobs; every port refuses a client without the key"
