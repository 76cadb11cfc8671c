"""Lost, frozen and full workers, and interrupts."""

import gc
import logging
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest

import multigpu as mg
from multigpu.dense.matrix.paging import Slab
from multigpu.runtime.execution.retry import run_operation
from tests.runtime.interrupts import interrupted_when
from tests.runtime.saboteur import hold, sabotage
from tests.support import (
    backward_error,
    definite,
    eps,
    eventually,
    random,
    solves,
    start_empty,
    stored_keys,
    used_memory,
)


def test_work_is_redone_when_a_worker_dies(spawned, two, tmp_path):
    a = da.random.default_rng(0).standard_normal((96, 96), chunks=24)
    placed, b = mg.asarray(a, chunks=(96, 16)), random(96)
    sabotage(two, tmp_path / "done", signal=signal.SIGKILL)
    x = mg.solve(placed, b, block=16)
    assert (tmp_path / "done").exists()
    assert backward_error(a, x, b) < 96 * eps(float)
    two.client.wait_for_workers(2, timeout=60)
    assert solves()


def test_an_operation_of_many_steps_starts_again_from_its_input(two, tmp_path):
    g = da.random.default_rng(0).standard_normal((24, 24), chunks=12)
    placed = mg.asarray(g + g.T, chunks=(24, 12))
    sabotage(two, tmp_path / "done", signal=signal.SIGKILL)
    w = mg.to_numpy(mg.eigvalsh(placed, block=12))
    assert (tmp_path / "done").exists()
    assert np.allclose(w, np.linalg.eigvalsh(mg.to_numpy(g + g.T)), rtol=0, atol=1e-12)


def test_what_died_with_its_worker_raises(two, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    sent = mg.asarray(random((4, 500, 700)))
    f = mg.Cholesky(mg.asarray(definite(64)), block=8)
    l = f.L
    address = two.devices[1]["address"]
    os.kill(two.client.run(os.getpid)[address], signal.SIGKILL)
    assert eventually(lambda: address not in two.client.nthreads())
    for use in (lambda: f.solve(np.ones(64)), l.compute, lambda: mg.to_numpy(sent)):
        with pytest.raises(mg.WorkerLostError, match=f"^worker {address} .*died") as caught:
            use()
        assert not re.search(r"\n|[0-9a-f]{32}", str(caught.value))  # It lists none of Dask's keys.
    logged = [r.getMessage() for r in caplog.records if r.name == "distributed.scheduler"]
    assert f"worker {address} died or was stopped, and the data that it held is lost" in logged
    assert not any("asarray-" in line for line in logged)
    assert solves()


def test_a_result_that_is_lost_after_its_input_has_failed_fails_too(no_cluster):
    with mg.start(2, backend="cpu") as cluster:
        pids = cluster.client.run(os.getpid)
        first, second = pids
        with dask.annotate(multigpu="fixed"):
            source = cluster.client.submit(abs, -1, workers=[first])
        sent = cluster.client.submit(float, source, workers=[first], allow_other_workers=True)
        result = cluster.client.submit(abs, sent, workers=[second], allow_other_workers=True)
        del sent
        assert result.result() == 1
        assert eventually(lambda: sum(map(len, cluster.client.has_what().values())) == 2)
        os.kill(pids[first], signal.SIGKILL)
        assert eventually(lambda: source.status == "error")
        os.kill(pids[second], signal.SIGKILL)
        assert eventually(lambda: result.status == source.status == "error")
        assert isinstance(result.exception(), mg.WorkerLostError)


def test_a_slow_input_is_not_a_stall(no_cluster):
    def slowly(x):
        time.sleep(5)
        return x

    with mg.start(1, backend="cpu", stall_timeout=2):
        assert mg.Cholesky(da.eye(4).map_blocks(slowly, meta=np.eye(0))).logdet() == 0


def test_what_cannot_fit_is_refused_before_it_starts(cluster):
    huge = da.broadcast_to(da.ones(1), (10**6, 10**6), chunks=-1)
    with pytest.raises(mg.OutOfMemoryError, match="bytes are needed on worker") as caught:
        mg.LU(huge)
    assert caught.value.needed > 10**12 > caught.value.free > 0
    assert solves()


def test_running_out_of_memory_in_a_task(cluster):
    huge = da.broadcast_to(mg.asarray(np.ones((1, 2, 2))), (10**12, 2, 2), chunks=-1)
    with pytest.raises(mg.OutOfMemoryError) as caught:
        mg.expm(huge).sum().compute()
    assert caught.value.needed == pytest.approx(32 * 10**12, rel=1e-3)
    assert solves()


@contextmanager
def watching_memory(cluster):
    """Yields a check that the memory comes back by itself, with the cycle collectors off."""
    start_empty(cluster)
    time.sleep(0.2)
    cluster.client.run(gc.collect)
    before = used_memory(cluster)

    def slabs():
        return sum(type(value) is Slab for value in gc.get_objects())

    def left():
        # A process's resident size says little, so on the CPU only count objects.
        leaked = used_memory(cluster) - before if cluster.backend == "cuda" else 0
        return stored_keys(cluster), sum(cluster.client.run(slabs).values()), max(leaked, 0)

    def check():
        assert eventually(lambda: not any(left()), 8), left()

    gc.disable()
    cluster.client.run(gc.disable)
    try:
        yield check
    finally:
        gc.enable()
        cluster.client.run(gc.enable)


@pytest.fixture
def leaves_nothing(cluster):
    with watching_memory(cluster) as check:
        yield check


def lazy_matrix():
    return da.random.default_rng(0).standard_normal((96, 96), chunks=24)


def test_a_rank_that_raises_in_a_collective_stops_the_others(square, tmp_path):
    with watching_memory(square) as check:
        sabotage(square, tmp_path / "pid", error=KeyError("on one rank"), seconds=0.2)
        with pytest.raises(KeyError, match="on one rank"):
            mg.LU(lazy_matrix(), block=8)
        check()
    assert solves()


def test_cancel_stops_ranks_that_wait_in_a_collective(square, tmp_path):
    def cancel():
        assert eventually((tmp_path / "pid").exists)
        square._workers.activity.cancel()

    with watching_memory(square) as check, ThreadPoolExecutor(1) as pool:
        sabotage(square, tmp_path / "pid", seconds=1)
        cancelled = pool.submit(cancel)
        with pytest.raises(mg.CancelledError):
            mg.LU(lazy_matrix(), block=8)
        cancelled.result()
        check()
    assert solves()


def test_a_rank_that_freezes_in_a_collective_stops_the_others(square, tmp_path, monkeypatch):
    assert solves()  # NCCL's first connection takes longer than the patience below.
    with watching_memory(square) as check:
        sabotage(square, tmp_path / "pid", signal=signal.SIGSTOP)
        monkeypatch.setattr(square._workers.watchdog, "patience", 3)
        try:
            with pytest.raises(mg.WorkerLostError, match="no progress for 3 s"):
                mg.LU(lazy_matrix(), block=8)
        finally:
            monkeypatch.undo()
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
        check()
    assert solves()


def test_a_rank_that_dies_in_a_collective_is_replaced(square, tmp_path):
    a, b = lazy_matrix(), random(96)
    with watching_memory(square) as check:
        sabotage(square, tmp_path / "pid", signal=signal.SIGKILL)
        x = mg.to_numpy(mg.solve(a, b, block=8))
        assert (tmp_path / "pid").exists()
        assert backward_error(a, x, b) < 96 * eps(float)
        check()


def test_steps_within_steps_are_tried_three_times_in_all(cluster):
    team, attempts = cluster._workers, []

    def lose():
        attempts.append(None)
        team.losses += 1
        raise mg.WorkerLostError("lost")

    inner = partial(run_operation, team, "inner", 0, lose)
    with pytest.raises(mg.WorkerLostError):
        run_operation(team, "outer", 0, partial(run_operation, team, "middle", 0, inner))
    assert len(attempts) == 3


def test_an_interrupt_cancels_the_work_and_frees_its_memory(cluster, leaves_nothing, tmp_path):
    start = time.time()
    a = mg.asarray(definite(1200))

    def panels():
        tasks = cluster.snapshot()["tasks"]
        return sum(task["task"] == "panel" and task["started"] > start for task in tasks)

    hold(cluster, tmp_path / "held")
    with (
        pytest.raises(KeyboardInterrupt) as still_held,
        interrupted_when((tmp_path / "held").exists),
    ):
        mg.LU(a, block=4)
    for future in a.dask.values():
        future.release()
    leaves_nothing()
    assert 0 < panels() < 300
    assert still_held.traceback
    assert solves()


def test_workers_outlive_an_interrupt_of_their_process_group(cluster):
    pids = cluster.client.run(os.getpid)
    for pid in pids.values():
        os.kill(pid, signal.SIGINT)
    assert solves()
    assert cluster.client.run(os.getpid) == pids


def test_twenty_factorizations_and_some_failures_leave_memory_flat(leaves_nothing):
    for i in range(20):
        with (mg.LU, mg.Cholesky)[i % 2](mg.asarray(definite(96)), block=32) as f:
            f.solve(np.ones(96))
    with pytest.raises(mg.NotPositiveDefiniteError):
        mg.Cholesky(mg.asarray(np.diag(np.r_[np.ones(50), -np.ones(46)])), block=16)
    leaves_nothing()
