"""The whole eigendecomposition by cuSOLVERMp, and by a stand-in for it on thread ranks."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import dask
import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.select import CPU, cuda_backend
from multigpu.dense.matrix.distribution import Axis
from multigpu.runtime.comm.messages import MessageTransport
from tests.conftest import close_cluster, on_threads, two_by_two
from tests.dense.test_eigh import check
from tests.support import eventually, hermitian, lower_only


def stand_in(monkeypatch, ranks, spoil):
    """The ranks put the matrix together as ScaLAPACK's layout says, and each solves all of it."""
    parts, met = {}, threading.Barrier(ranks, timeout=30)

    def solve(grid, n, block, a, v):
        rank, shape = grid
        places = divmod(rank, shape[0])[::-1]
        own = np.ix_(
            *(Axis.cyclic(n, block, m).indices(i) for m, i in zip(shape, places, strict=True))
        )
        parts[rank] = own, a
        met.wait()
        whole = np.zeros((n, n), a.dtype)
        for where, entries in parts.values():
            whole[where] = entries
        values, vectors = np.linalg.eigh(whole)
        info = spoil(values, vectors)
        v[...] = vectors[own]
        return values, info or 0

    library = SimpleNamespace(
        grid_for=lambda *grid: grid, eigh=lambda *problem: nullcontext(partial(solve, *problem))
    )
    monkeypatch.setattr(MessageTransport, "lending", lambda self: lambda _: nullcontext(self._rank))
    monkeypatch.setattr(CPU, "cusolvermp", lambda: library)


def which_ran(caplog, a):
    caplog.set_level(logging.INFO, "multigpu")
    with mg.trace() as trace:
        check(a, *mg.eigh(mg.asarray(lower_only(a), chunks=len(a) // 3 + 1)))
    method = [x for x in caplog.messages if "eigenvalues" in x][-1].split(" by ")[1]
    assert ("cusolvermp" in set(trace.to_frame().task)) == ("cuSOLVERMp" in method)
    return method


@pytest.mark.parametrize("shape", [(1, 2), (3, 2)])
def test_the_library_gets_scalapack_s_layout(monkeypatch, caplog, shape):
    stand_in(monkeypatch, shape[0] * shape[1], lambda values, vectors: None)
    with on_threads(shape):
        assert which_ran(caplog, hermitian((53, 53), complex) * 1e200) == "cuSOLVERMp"
        with dask.config.set({"multigpu.cusolvermp": False}):
            assert which_ran(caplog, hermitian((48, 48), float)) == "bisection"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda values, vectors: 3,
        lambda values, vectors: values.__setitem__(-1, values[-1] * (1 + 1e-10)),
        lambda values, vectors: vectors.__setitem__((4, 7), vectors[4, 7] + 1e-10),
        lambda values, vectors: vectors.__setitem__((0, 0), np.nan),
    ],
)
def test_a_wrong_answer_of_the_library_is_not_used(monkeypatch, caplog, spoil):
    stand_in(monkeypatch, 2, spoil)
    with on_threads((2, 1)):
        assert "failed its check" in which_ran(caplog, hermitian((32, 32), float))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nccl_cuda4"])
def test_on_four_workers(name, caplog):
    if not cuda_backend().cusolvermp():
        pytest.skip("cuSOLVERMp is not installed")
    with two_by_two(name) as cluster:
        for n, dtype in ((40, "float64"), (33, "float32"), (32, "complex64"), (35, "complex128")):
            assert which_ran(caplog, hermitian((n, n), dtype)) == "cuSOLVERMp"
        with cluster.using(4, grid=(1, 4)):
            assert which_ran(caplog, np.ones((64, 64), complex)) == "cuSOLVERMp"


def _arm(flag, dies):
    from multigpu.backend.cuda import cusolvermp

    eigh = cusolvermp.eigh

    def announced(solve):
        flag.touch()
        if dies:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return solve()

    @contextmanager
    def once(*arguments):
        cusolvermp.eigh = eigh
        with eigh(*arguments) as solve:
            yield partial(announced, solve)

    cusolvermp.eigh = once


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nccl_cuda4"])
def test_cancel_waits_for_the_library_and_a_lost_worker_does_not(name, tmp_path):
    if not cuda_backend().cusolvermp():
        pytest.skip("cuSOLVERMp is not installed")
    a = hermitian((60, 60), float)
    with two_by_two(name) as cluster, ThreadPoolExecutor(1) as pool:
        pids, victim = cluster.client.run(os.getpid), [cluster.devices[1]["address"]]
        cluster.client.run(_arm, tmp_path / "entered", False, workers=victim)
        pool.submit(
            lambda: eventually((tmp_path / "entered").exists) and cluster._workers.activity.cancel()
        )
        with pytest.raises(mg.CancelledError):
            mg.eigh(mg.asarray(a))
        check(a[:9, :9], *mg.eigh(mg.asarray(a[:9, :9])))
        assert cluster.client.run(os.getpid) == pids

        cluster.client.run(_arm, tmp_path / "dying", True, workers=victim)
        check(a, *mg.eigh(mg.asarray(a)))  # It starts again, on the workers' replacements.
    assert not set(cluster.client.run(os.getpid).values()) & set(pids.values())
    close_cluster()
