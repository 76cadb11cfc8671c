import ipaddress
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import psutil
import pytest
import threadpoolctl
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

import multigpu as mg
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.runtime.comm.messages import LENT_BYTES
from tests.support import definite, eventually, random, solves

LOOPBACK = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


def tasks_since(cluster, start, operation):
    tasks = cluster.snapshot()["tasks"]
    return [task for task in tasks if task["started"] >= start and task["operation"] == operation]


def test_every_port_is_on_loopback(cluster):
    assert solves()
    me = psutil.Process()
    listening = [
        connection.laddr
        for process in (me, *me.children(recursive=True))
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    ]
    # The scheduler and each worker have a port for Dask and one for HTTP; each nanny has one.
    assert len(listening) >= 2 + 3 * len(cluster.devices)
    assert [
        address for address in listening if not ipaddress.ip_address(address.ip).is_loopback
    ] == []


def test_the_snapshot_is_plain_data_that_adds_up(cluster):
    start, n = time.time(), 96
    mg.Cholesky(mg.asarray(definite(n)), block=16)
    snapshot = cluster.snapshot()
    assert json.loads(json.dumps(snapshot)) == snapshot
    tasks = tasks_since(cluster, start, "cholesky")
    assert sum(task["flops"] for task in tasks) == pytest.approx(n**3 / 3)
    assert [task["step"] for task in tasks if task["task"] == "panel"] == list(range(6))
    assert {task["worker"] for task in tasks} == {device["worker"] for device in cluster.devices}
    assert all(task["device_seconds"] > 0 < task["bytes"] for task in tasks if task["flops"])


def test_panels_take_the_direct_route(team):
    def received(route):
        return sum(worker["received"][route] for worker in team.snapshot()["workers"])

    # Each panel is larger than `LENT_BYTES`. Smaller messages, such as pivots, go as bytes.
    a = mg.asarray(random((1024, 1024)), chunks=(1024, 256))
    route, other = ("ipc", "host") if team.backend == "cuda" else ("host", "ipc")
    before = received(route), received(other)
    mg.LU(a, block=256)
    assert received(route) - before[0] >= a.nbytes / 2
    indirect = received(other) - before[1]
    assert indirect < LENT_BYTES if team.backend == "cuda" else indirect == 0


def test_using_narrows_the_workers(team):
    start = time.time()
    with team.using(1):
        assert solves()
        mg.to_numpy(mg.expm(da.ones((16, 2, 2), chunks=(1, 2, 2))))
    used = tasks_since(team, start, "lu") + tasks_since(team, start, "expm")
    assert {task["worker"] for task in used} == {"0"}
    with pytest.raises(ValueError, match="the cluster has"), team.using(9):
        pass


def test_threads_may_submit_at_once(cluster):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(solves, range(3)))


def test_a_second_start_reuses_or_replaces_the_first(no_cluster):
    with mg.start(1, backend="cpu") as first:
        assert mg.start(1, backend="cpu") is first
        with mg.start(2, backend="cpu") as second:
            assert "closed" in repr(first)
            assert len(second.devices) == 2
            pids = second.client.run(lambda: psutil.Process().pid).values()
            pools = second.client.run(threadpoolctl.threadpool_info).values()
    assert {pool["num_threads"] for some in pools for pool in some} == {max(1, CPU_COUNT // 2)}
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.mark.skipif(bool(visible_gpus()), reason="there is a GPU")
def test_without_a_gpu_auto_says_so_and_cuda_raises(no_cluster, caplog):
    with pytest.raises(RuntimeError, match="no GPU"):
        mg.start(backend="cuda")
    with mg.start(1) as cluster:
        assert cluster.backend == "cpu"
    assert "no GPU" in caplog.text


def test_a_gpu_without_its_packages_is_not_quietly_left_idle(monkeypatch):
    monkeypatch.setattr("multigpu.runtime.cluster.launch.visible_gpus", lambda: [2**30])
    monkeypatch.setattr("multigpu.runtime.cluster.launch.find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="cuda12 or cuda13"):
        mg.start()


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"backend": "gpu"}, {"protocol": "ib"}, {"stall_timeout": 0},
     {"n_workers": 2},
     {"backend": "cpu", "protocol": "ucx"}],
)  # fmt: skip
def test_bad_arguments_start_nothing(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        mg.start(**options)


def their_cluster(backend):
    if backend == "cpu":
        return LocalCluster(n_workers=1, threads_per_worker=2, **LOOPBACK)
    from dask_cuda import LocalCUDACluster

    return LocalCUDACluster(n_workers=1, **LOOPBACK)


def test_someone_elses_cluster_works_and_is_left_running(backend, tmp_path):
    with their_cluster(backend) as theirs:
        with Client(theirs) as client:
            assert solves()
            with mg.connect(client) as cluster:
                assert cluster.backend == backend
                assert cluster.snapshot()["tasks"]
        (tmp_path / "scheduler.json").write_text(json.dumps({"address": theirs.scheduler_address}))
        for target in (theirs, theirs.scheduler_address, tmp_path / "scheduler.json"):
            with mg.connect(target):
                assert solves()
        assert len(theirs.scheduler.workers) == 1


def test_a_client_that_is_not_dasks_default(no_cluster):
    with (
        LocalCluster(n_workers=2, processes=False, **LOOPBACK) as theirs,
        Client(theirs, set_as_default=False) as client,
        mg.connect(client) as cluster,
    ):
        assert solves()
        assert len({task["worker"] for task in cluster.snapshot()["tasks"]}) == 2


def test_connecting_to_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="scheduler file"):
        mg.connect(str(tmp_path / "absent.json"))
    with pytest.raises(TypeError, match="cannot connect"):
        mg.connect(8786)


def test_a_late_worker_gets_a_backend_and_work(backend):
    with mg.start(1, backend=backend) as cluster:
        assert solves()
        cluster.client.cluster.scale(2)
        cluster.client.wait_for_workers(2, timeout=60)
        assert solves()
        assert all(worker["totals"]["flops"] for worker in cluster.snapshot()["workers"])


def test_what_was_on_a_closed_cluster_raises(no_cluster):
    with mg.start(1, backend="cpu", processes=False):
        a = mg.asarray(np.eye(3))
        f = mg.LU(a)
    for use in (f.solve, mg.to_numpy, mg.asarray, mg.lu, mg.expm):
        with pytest.raises(mg.WorkerLostError, match="closed"):
            use(a + 1)
    f.close()


def test_importing_is_light():
    heavy = (
        "cupy",
        "nvmath",
        "dask_cuda",
        "numba",
        "flint",
        "zarr",
        "ipywidgets",
        "matplotlib",
        "bokeh",
    )
    code = f"import multigpu, sys; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
