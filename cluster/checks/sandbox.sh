# shellcheck shell=bash
# Sourced by the checks. It runs the check again in namespaces of its own, as the host "head" of a
# network with no way out, which also holds "node1" and "node2". When the check ends, however it
# ends, the kernel ends every process and removes every namespace, mount and scratch file.
set -euo pipefail

skip() {
  echo "skipped: $*"
  exit 77
}

needs() {
  for program; do command -v "$program" >/dev/null || skip "$program is not installed"; done
}

fail() {
  tail -n 15 "$work"/*.log >&2 || true
  echo "FAILED: $*" >&2
  exit 1
}

passed() { echo "ok: $*"; }

# eventually SECONDS COMMAND...
eventually() {
  local deadline=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    [ "$SECONDS" -lt "$deadline" ] || fail "after $1 s, still not true: ${*:2}"
    sleep 0.3
  done
}

says() { grep -qF -- "$2" "$1" || fail "$1 does not say: $2"; }

# on HOST COMMAND...
on() { nsenter --net="/run/netns/$1" --uts="/run/uts-$1" "${@:2}"; }

no_dask() { ! pgrep -f 'node\.py|launch\.py|-m dask|dask_worker|multiprocessing'; }

nothing_left() {
  eventually 60 no_dask
  [ -z "$(find "$work" -name 'multigpu-key-*')" ] || fail "a key was left behind"
}

enter_sandbox() {
  needs unshare nsenter ip ss pgrep "${PYTHON:=python3}"
  [ "$(id -u)" = 0 ] || skip "making network namespaces needs root"
  local unshare=(unshare --net --uts --ipc --pid --mount-proc --fork --kill-child)
  if [ $$ != 1 ] || [ -z "${MULTIGPU_SANDBOX:-}" ]; then
    "${unshare[@]}" ip link add probe type veth 2>/dev/null || skip "namespaces or veth are refused"
    "$PYTHON" -c 'import cryptography, dask_jobqueue, multigpu' 2>/dev/null ||
      skip "$PYTHON lacks multigpu or its cluster extra; set PYTHON"
    MULTIGPU_SANDBOX=1 exec "${unshare[@]}" bash "$0"
  fi
  trap 'exit 130' INT TERM
  PYTHON=$("$PYTHON" -c 'import sys; print(sys.executable)')
  PATH=$(dirname "$PYTHON"):$PATH

  mount -t tmpfs -o mode=755 scratch /run
  work="/run/it's a folder" # every path has a space and a quote
  mkdir -p "$work/tmp"
  cp -r "$(dirname "$0")/.." "$work/the recipes"
  # shellcheck disable=SC2034
  recipes="$work/the recipes" probe="$work/the recipes/checks/probe.py"
  export TMPDIR="$work/tmp" HOME="$work"
  cd "$work"

  printf '%s\n' "127.0.0.1 localhost" 192.0.2.{"10 head","1 node1","2 node2"} >/run/hosts
  mount --bind /run/hosts /etc/hosts
  hostname head
  ip link set lo up
  ip link add eth0 up type bridge
  ip address add 192.0.2.10/24 dev eth0
  for n in 1 2; do
    ip netns add "node$n"
    touch "/run/uts-node$n"
    unshare --uts="/run/uts-node$n" hostname "node$n"
    ip link add "to$n" up master eth0 type veth peer name eth0 netns "node$n"
    on "node$n" ip address add "192.0.2.$n/24" dev eth0
    on "node$n" ip link set eth0 up
    on "node$n" ip link set lo up
  done
  "$PYTHON" -c 'import numpy as np
np.save("my a.npy", np.random.default_rng(0).random((300, 300)) + 300 * np.eye(300))'
}

# `multigpu solve` takes B as A times ones.
solved() {
  "$PYTHON" -c 'import sys, numpy as np
np.testing.assert_allclose(np.load(sys.argv[1]), np.ones(300), rtol=1e-12)' "$1" || fail "$1 is wrong"
}
