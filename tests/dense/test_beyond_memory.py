"""Matrices larger than a worker's capacity: what is held at once, and what is refused."""

import gc

import numpy as np
import pytest
import scipy.linalg
from distributed import WorkerPlugin

import multigpu as mg
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.memory_budget import MemoryBudget
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.layout import Layout
from tests.support import (
    backward_error,
    definite,
    eps,
    eventually,
    is_near,
    random,
    stored_keys,
    wide,
)

N, BLOCK = 48, 12


class Largest(WorkerPlugin):
    """The most entries of any one array that a task has left on a worker."""

    name = "largest"

    def setup(self, worker):
        self.worker, self.most = worker, 0

    def transition(self, key, start, finish, **kwargs):
        value = self.worker.data.get(key) if finish == "memory" else None
        arrays = value.arrays() if isinstance(value, DevicePayload) else [value]
        self.most = max([self.most, *(getattr(array, "size", 0) for array in arrays)])


def largest_piece(cluster, call):
    gc.collect()
    assert eventually(lambda: not any("asarray" not in key[0] for key in stored_keys(cluster)))
    cluster.client.register_plugin(Largest())
    try:
        result = call()
        most = cluster.client.run(lambda dask_worker: dask_worker.plugins["largest"].most)
    finally:
        cluster.client.unregister_worker_plugin("largest")
    assert min(most.values()) > 0  # every worker took part
    return max(most.values()), result


@pytest.mark.parametrize(
    ("call", "entries"),
    [
        (lambda a: mg.qr(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.matmul(a, a, block=BLOCK), N * BLOCK),
        (lambda a: mg.inv(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.expm(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.LDL(a, block=BLOCK).solve(np.ones(N)), N * BLOCK),
        (lambda a: mg.solve(a, np.ones(N), precision="mixed", block=BLOCK), N * BLOCK),
        # A block column of [X; I], or a part of the spectrum: at most half of the matrix.
        (lambda a: mg.eigh(a, block=BLOCK), N * N // 2),
        (lambda a: mg.lstsq(a, np.ones(N), block=BLOCK), N * N // 2),
    ],
    ids=["qr", "matmul", "inv", "expm", "ldl", "mixed", "eigh", "lstsq and svd"],
)
def test_the_largest_piece_that_a_worker_holds(team, call, entries):
    a = mg.asarray(definite(N), chunks=(N, BLOCK))
    assert largest_piece(team, lambda: call(a))[0] <= entries


def test_the_largest_piece_of_a_tall_matrix(team):
    a = mg.asarray(random((800, 10)), chunks=(100, 10))
    assert largest_piece(team, lambda: mg.svd(a))[0] <= 100 * 10


def test_a_block_spreads_a_product_with_a_vector(team):
    a, x = random((N, N)), mg.asarray(np.ones(N), chunks=-1)
    assert is_near(
        largest_piece(team, lambda: mg.matmul(a, x, block=BLOCK))[1], a.sum(axis=1), float
    )


def test_a_kept_error_keeps_no_copies(team):
    a = mg.asarray(np.diag(np.r_[np.ones(7), np.nan]))
    errors = []
    for call in (mg.LDL, mg.eigh, lambda a, block: mg.matmul(a, a, block=block)):
        with pytest.raises(ValueError, match="nan") as caught:
            call(a, block=4)
        errors.append(caught)
    assert eventually(lambda: all("asarray" in key[0] for key in stored_keys(team)))


@pytest.fixture
def small(cluster, monkeypatch):
    """Workers that are planned for as if they could store half of an N x N matrix between them."""
    monkeypatch.setattr(Workers, "capacity", lambda self, on: 8 * N * N // (2 * len(on)))
    return cluster


@pytest.mark.parametrize("chunks", [(N, 6), (10, N)])
def test_factors_in_rounds(small, chunks):
    matrix, b = definite(N), random((N, 20))
    a = mg.asarray(matrix, chunks=chunks)
    for factor in (mg.Cholesky, mg.LU, mg.QR):
        with factor(a, block=6) as f:
            assert backward_error(matrix, f.solve(b[:, 0]), b[:, 0]) < N * eps(float)
    assert backward_error(matrix, mg.solve(a, b, block=12), b) < N * eps(float)
    assert is_near(mg.matmul(a, a, block=12), matrix @ matrix, float)


def test_a_wide_factor_in_rounds(small):
    a = random((20, 90))
    p, l, u = mg.lu(mg.asarray(a), block=8)
    assert is_near(wide(l)[p] @ wide(u), a, float)


def test_what_fits_no_device_is_spread_without_being_asked(team, monkeypatch):
    monkeypatch.setattr(Workers, "capacity", lambda self, on: 8 * 32 * 32 * 4)
    matrix = definite(32)
    a = mg.asarray(matrix, chunks=(32, 4))
    most, (e, w) = largest_piece(team, lambda: (mg.expm(a), mg.eigvalsh(a)))
    assert most <= 32 * 32 // 2
    assert is_near(e, scipy.linalg.expm(matrix), float)
    assert is_near(w, np.linalg.eigvalsh(matrix), float)


def test_rounds_fill_half_of_the_capacity():
    layout = Layout.cyclic((10, 10), 1, "ab")
    assert layout.rounds(lambda j: 10, 40) == [range(4), range(4, 8), range(8, 10)]
    assert layout.rounds(lambda j: 10, 1) == [range(j, j + 2) for j in range(0, 10, 2)]


def test_spilling_makes_room_up_to_the_host_s_memory():
    room = MemoryBudget(capacity=50, free=20, with_spilling=100)
    assert room.refusal(90, 10, "w") is None
    refusals = [room.refusal(*need, "w") for need in ((110, 10), (90, 30), (90, None))]
    assert [(r.needed, r.free) for r in refusals] == [(110, 100), (30, 20), (90, 20)]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [1, 2])
def test_factors_spill_at_half_the_matrix(no_cluster, workers):
    matrix, b = definite(1024), random(1024)
    with mg.start(workers, backend="cuda", device_memory_limit=matrix.nbytes // (2 * workers)) as c:
        a = mg.asarray(matrix, chunks=(1024, 64) if workers == 1 else (128, 1024))
        for factor in (mg.Cholesky, mg.LU, mg.QR):
            with factor(a, block=64) as f:
                spilled = c.client.run(lambda dask_worker: list(dask_worker.data.host)).values()
                assert all(any("keep" in key[0] for key in keys) for keys in spilled)
                assert backward_error(matrix, f.solve(b), b) < 1024 * eps(float)
        q, r = mg.qr(a, block=64)
        assert is_near(mg.matmul(q, r, block=64), matrix, float)
