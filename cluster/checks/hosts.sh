#!/usr/bin/env bash
# The recipes for several hosts, by hand and by SSH, across network namespaces with CPU workers.
# shellcheck source=cluster/checks/sandbox.sh
. "$(dirname "$0")/sandbox.sh"
needs ssh ssh-keygen sshd
enter_sandbox
node=("$PYTHON" "$recipes/node.py")
address=tls://head:8786

"${node[@]}" key "my key.pem"
"${node[@]}" scheduler "my key.pem" 2>scheduler.log &
scheduler=$!
for host in node1 node2; do
  on "$host" "${node[@]}" workers "my key.pem" $address --backend cpu --workers 1 2>"$host.log" &
done
"${node[@]}" run "my key.pem" $address "$PYTHON" "$probe" node1 node2 &>probe.log || fail "the probe"
passed "by hand: a solve on two hosts; every port refuses a client without the key"

on node1 "${node[@]}" run "my key.pem" $address multigpu solve "my a.npy" -o x1.npy &>run.log ||
  fail "multigpu solve"
solved x1.npy
"${node[@]}" key other.pem
DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=3s "${node[@]}" run other.pem $address \
  multigpu solve "my a.npy" &>other.log && fail "another key was accepted"
says other.log "certificate"
kill $scheduler
nothing_left
passed "by hand: multigpu solve runs with the key, and not with another; workers end with the scheduler"

mkdir /run/sshd /run/ssh
ssh-keygen -q -t ed25519 -N '' -f /run/ssh/host
ssh-keygen -q -t ed25519 -N '' -f /run/ssh/user
echo "* $(cat /run/ssh/host.pub)" >/run/ssh/known
printf '%s\n' "IdentityFile /run/ssh/user" "UserKnownHostsFile /run/ssh/known" >"ssh config"
cat >/run/ssh/sshd_config <<EOF
HostKey /run/ssh/host
AuthorizedKeysFile /run/ssh/user.pub
PasswordAuthentication no
PidFile none
SetEnv CUDA_VISIBLE_DEVICES=-1 "HOME=$HOME" "TMPDIR=$TMPDIR" "PYTHONPATH=${PYTHONPATH:-}"
EOF
for host in node1 node2; do
  on "$host" "$(command -v sshd)" -f /run/ssh/sshd_config -E "$work/sshd.log"
  eventually 20 ssh -F "ssh config" -oBatchMode=yes "$host" true
done
launch=("$PYTHON" "$recipes/launch.py" --ssh "ssh -F 'ssh config'" --backend cpu --workers 1)

"${launch[@]}" --hosts node1,node2 "$PYTHON" "$probe" node1 node2 &>ssh.log || fail "the probe"
nothing_left
passed "SSH: a solve on two hosts; every port refuses a client without the key"

"${launch[@]}" --hosts node1,node2 --interface eth0 multigpu solve "my a.npy" -o x2.npy --json \
  >report.json 2>ssh.log || fail "multigpu solve"
solved x2.npy
"$PYTHON" -m json.tool report.json >/dev/null || fail "standard output holds more than the report"
[ "$(wc -l <ssh.log)" = 1 ] || fail "a good run should log one line"
nothing_left
passed "SSH: multigpu solve, with only its report on standard output"

"${launch[@]}" --hosts node1,head touch ran &>ssh.log && fail "a host without sshd went unnoticed"
says ssh.log "ssh head ended with status 255"
"${launch[@]:0:4}" --hosts node1 touch ran &>ssh.log && fail "a host without a GPU went unnoticed"
says ssh.log "multigpu on node1: no GPU is visible"
[ ! -e ran ] || fail "the command ran on part of a cluster"
nothing_left
passed "SSH: a host that refuses, or has no GPU, is named, and the command does not run"

# shellcheck disable=SC2317
node2_is_empty() { [ "$(ip netns pids node2 | wc -l)" = 1 ]; } # but for sshd
# shellcheck disable=SC2016
"${launch[@]}" --hosts node1,node2 sh -c 'touch ready; until [ -e lost ]; do sleep 0.2; done
  multigpu solve "my a.npy" -o x3.npy --scheduler "$DASK_SCHEDULER_ADDRESS"' &>ssh.log &
eventually 120 test -e ready
kill "$(pgrep -P $! -f -- '-- node2 ')"
eventually 60 grep "ssh node2 ended" ssh.log
eventually 60 node2_is_empty
touch lost
wait $! || fail "the command did not outlive a host"
says ssh.log "with 1 worker"
solved x3.npy
nothing_left
passed "SSH: the command goes on when a host is lost"

for signal in TERM KILL; do
  "${launch[@]}" --hosts node1,node2 sh -c "touch $signal; sleep 600" &>ssh.log &
  eventually 120 test -e $signal
  kill -$signal $!
  wait $! 2>/dev/null && fail "SIG$signal gave status 0"
  if [ $signal = KILL ]; then # a killed launcher cannot remove its own copy of the key
    eventually 60 no_dask
    [ "$(find "$TMPDIR" -name cluster.pem | wc -l)" = 1 ] || fail "a host kept the key"
  else
    nothing_left
  fi
done
passed "SSH: no worker outlives a launcher that is stopped or killed"
