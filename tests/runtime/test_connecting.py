"""Clusters that others started: mismatches, dead addresses, and a scheduler that goes."""

import json
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import multigpu as mg
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster.plugin import plugin_of, run_task
from tests.support import definite, eventually, solves

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "worker_dashboard_address": "127.0.0.1:0",
}


def test_mismatches_between_workers_are_named(no_cluster):
    def pretend(package, version):
        module = __import__(package)
        before, module.__version__ = module.__version__, version
        return before

    def pretend_to_be_on_a_gpu(dask_worker):
        plugin = plugin_of(dask_worker)
        plugin.identity = (plugin.identity() | {"backend": "cuda"}).copy

    with LocalCluster(n_workers=2, **LOOPBACK) as local, Client(local) as client:
        odd = sorted(client.nthreads())[1:]
        client.run(pretend, "multigpu", "0.0.1", workers=odd)
        with pytest.raises(ValueError, match=rf"multigpu differ: .* 0\.0\.1 on worker {odd[0]};"):
            mg.connect(local.scheduler_address)
        client.run(pretend, "multigpu", mg.__version__, workers=odd)
        before = client.run(pretend, "scipy", "1.15.0", workers=odd)[odd[0]]
        with pytest.warns(UserWarning, match=rf"scipy differ: .*1\.15\.0 on worker {odd[0]}"):
            mg.connect(local.scheduler_address).close()
        client.run(pretend, "scipy", before, workers=odd)
        client.run(pretend_to_be_on_a_gpu, workers=odd)
        with pytest.raises(ValueError, match=f"backends differ: cpu on .* cuda on worker {odd[0]}"):
            mg.connect(local.scheduler_address)


def test_a_late_worker_whose_gpu_fails_does_not_work_on_the_cpu(no_cluster, monkeypatch):
    def no_room():
        raise MemoryError("the GPU is full")

    options = {"n_workers": 1, "processes": False, "protocol": "tcp", **LOOPBACK}
    with LocalCluster(**options) as local, mg.connect(local) as cluster:
        monkeypatch.setattr(dask_compat, "is_cuda_worker", lambda worker: True)
        monkeypatch.setattr("multigpu.runtime.cluster.plugin.cuda_backend", no_room)
        local.scale(2)
        cluster.client.wait_for_workers(2, timeout=60)
        with pytest.raises(mg.WorkerLostError, match=r"could not start .*the GPU is full"):
            mg.asarray([1.0])
        # Dask may also hand it a lazy result's task, which no check of the workers precedes.
        late = local.workers[1].address
        task = cluster.client.submit(run_task, None, None, repr, workers=[late])
        assert "the GPU is full" in str(task.exception(30))


@pytest.mark.parametrize("listens", [False, True])
def test_it_gives_up_on_a_dead_or_mute_address(no_cluster, tmp_path, listens):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = "tcp://{}:{}".format(*port.getsockname())
        (tmp_path / "stale.json").write_text(json.dumps({"address": address}))
        with pytest.raises(ConnectionError, match=f"cannot connect to {address}"):
            mg.connect(tmp_path / "stale.json", timeout=0.5)


def test_a_scheduler_file_without_an_address(tmp_path):
    (tmp_path / "empty.json").touch()
    with pytest.raises(ValueError, match="holds no address"):
        mg.connect(tmp_path / "empty.json")


OWNER = """
import sys, multigpu as mg
if __name__ == "__main__":
    print(mg.start(2, backend=sys.argv[1]).client.scheduler.address, flush=True)
    sys.stdin.read()
"""


def test_a_lost_scheduler_raises_and_leaves_no_process(backend, tmp_path):
    (tmp_path / "owner.py").write_text(OWNER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, tmp_path / "owner.py", backend], **pipes) as owner,
        mg.connect(owner.stdout.readline().strip(), timeout=2) as cluster,
    ):
        a, children = mg.asarray(definite(1200)), psutil.Process(owner.pid).children(True)
        assert solves()

        def in_the_middle():
            return sum(task["task"] == "panel" for task in cluster.snapshot()["tasks"]) > 8

        killer = threading.Thread(target=lambda: eventually(in_the_middle) and owner.kill())
        killer.start()
        with pytest.raises(mg.WorkerLostError, match="scheduler"):
            mg.LU(a, block=4)
        killer.join()
        with pytest.raises(mg.WorkerLostError):
            mg.solve(a, np.ones(1200))

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(children) >= 2
    assert eventually(lambda: not any(map(is_alive, children)))
