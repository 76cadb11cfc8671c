"""Matrices larger than a worker's capacity: what is held at once, and what is refused."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from multigpu.backend.cpu.host import CpuHost
from multigpu.dense.matrix import paging
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.memory_budget import MemoryBudget
from tests.conftest import on_threads
from tests.support import (
    backward_error,
    definite,
    eps,
    eventually,
    growing,
    is_near,
    is_orthonormal,
    random,
    stored_keys,
    wide,
)

N, BLOCK = 48, 12


@pytest.fixture
def peaks(monkeypatch):
    """The most entries that each rank's slabs have held on its device, and the largest slab."""
    fetch, live = paging.Pager.fetch, {}
    most = Counter()

    def counted(self, slab, dtype, *, write):
        array = fetch(self, slab, dtype, write=write)
        slabs = live.setdefault(self, weakref.WeakSet())
        slabs.add(slab)
        most[self] = max(most[self], sum(s.device.size for s in slabs if s.device is not None))
        most["slab"] = max(most["slab"], array.size)
        return array

    monkeypatch.setattr(paging.Pager, "fetch", counted)
    # Memory from the pool holds anything, and a part of it that is never saved must show.
    monkeypatch.setattr(CpuHost, "empty", lambda self, *form: np.full(form[0], np.nan, *form[1:]))
    return most


@pytest.mark.parametrize(
    ("call", "entries"),
    [
        (lambda a: mg.qr(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.matmul(a, a, block=BLOCK), N * BLOCK),
        (lambda a: mg.inv(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.expm(a, block=BLOCK), N * BLOCK),
        (lambda a: mg.LDL(a, block=BLOCK).solve(np.ones(N)), N * BLOCK),
        (lambda a: mg.solve(a, np.ones(N), precision="mixed", block=BLOCK), N * BLOCK),
        # A block column of [X; I], or a part of the spectrum, is at most half of the matrix.
        (lambda a: mg.eigh(a, block=BLOCK), N * N // 2),
        (lambda a: mg.lstsq(a, np.ones(N), block=BLOCK), N * N // 2),
    ],
    ids=["qr", "matmul", "inv", "expm", "ldl", "mixed", "eigh", "lstsq and svd"],
)
def test_the_largest_piece_that_a_rank_holds(peaks, call, entries):
    with on_threads((1, 2)):
        call(mg.asarray(definite(N), chunks=(N, BLOCK)))
    assert 0 < peaks["slab"] <= entries


def test_no_rank_holds_more_than_its_share_of_a_factor(peaks):
    with on_threads((2, 2)):
        mg.LU(mg.asarray(definite(N), chunks=16), block=4)
    assert sorted(peaks.values())[1:] == [N * N // 4] * 4


def test_a_tall_matrix_stays_in_its_rows(peaks):
    with on_threads((4, 1)):
        u, _, _ = mg.svd(a := mg.asarray(random((800, 10)), chunks=(100, 10)))
    assert u.chunks == a.chunks and peaks["slab"] <= 100 * 10


def test_a_row_of_ranks_shares_a_tall_matrix(peaks):
    with on_threads((1, 2)):
        mg.LU(mg.asarray(random((400, 20)), chunks=(100, 20)))
    assert max(peaks.values()) == 400 * 10


@pytest.mark.parametrize(
    ("operand", "pages"),
    [
        (lambda x: mg.asarray(x, chunks=(96, 2)), False),
        (lambda x: mg.asarray(x, chunks=(24, 96)), True),
        (lambda x: mg.asarray(x.astype("float32"), chunks=(96, 2)), True),
    ],
    ids=["in place", "other chunks", "other dtype"],
)
def test_a_product_counts_the_operands_that_it_must_copy(peaks, operand, pages):
    x = np.round(8 * random((96, 96)))
    with on_threads((1, 2), capacity=x.nbytes * 3 // 4):
        assert is_near(mg.matmul(operand(x), mg.asarray(x, chunks=(96, 2)), block=2), x @ x, float)
    assert {pager.budget is not None for pager in peaks if pager != "slab"} == {pages}


@pytest.mark.parametrize(
    "call",
    [
        lambda a: mg.Cholesky(mg.asarray(a), block=2),
        lambda a: mg.LU(mg.asarray(growing(140)), block=32),
        lambda a: mg.LU(np.where(a < 0, np.nan, a)),
        lambda a: mg.solve(np.sign(a), a[-1], assume_a="pos", precision="mixed"),
    ],
    ids=["indefinite", "overflow", "nan", "mixed"],
)
def test_a_failed_factorization_is_freed_without_the_collector(monkeypatch, call):
    slabs, fetch, a = [], paging.Pager.fetch, np.eye(N)
    a[:2, :2] = [[-1e308, 1e308], [1e308, 1e308]]

    def watched(self, slab, dtype, *, write):
        slabs.append(weakref.ref(slab))
        return fetch(self, slab, dtype, write=write)

    monkeypatch.setattr(paging.Pager, "fetch", watched)
    gc.disable()
    try:
        with on_threads((1, 2)), pytest.raises(ValueError):
            call(a)
        assert slabs and not any(slab() for slab in slabs)
    finally:
        gc.enable()


def test_a_block_spreads_a_product_with_a_vector(team):
    a, x = random((N, N)), mg.asarray(np.ones(N), chunks=-1)
    with mg.trace() as t:
        assert is_near(mg.matmul(a, x, block=BLOCK), a.sum(axis=1), float)
    assert t.to_frame().query("flops > 0").worker.nunique() == len(team.devices)


def test_a_kept_error_keeps_no_copies(team):
    a = mg.asarray(np.diag(np.r_[np.ones(7), np.nan]))
    errors = []
    for call in (mg.LDL, mg.eigh, lambda a, block: mg.matmul(a, a, block=block)):
        with pytest.raises(ValueError, match="nan") as caught:
            call(a, block=4)
        errors.append(caught)
    assert eventually(lambda: all("asarray" in key[0] for key in stored_keys(team)))


@pytest.mark.parametrize("grid", [(1, 1), (1, 2), (2, 2)])
def test_a_device_holds_a_third_of_its_share(peaks, grid):
    n, room = 72, 72 * 72 // (3 * grid[0] * grid[1])
    matrix, b = definite(n), random((n, 9))
    with on_threads(grid, capacity=8 * room):
        a = mg.asarray(matrix, chunks=(n, 3))
        for factor in (mg.Cholesky, mg.LU, mg.QR):
            peaks.clear()
            with factor(a, block=2) as f:
                assert room / 3 < max(peaks.values()) <= room  # Buffers take up to half.
                for sides in (b, b[:, 0]):
                    assert backward_error(matrix, f.solve(sides), sides) < n * eps(float)


@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU, mg.QR])
def test_a_solve_brings_each_triangle_once_and_saves_none(peaks, monkeypatch, factor):
    moved, copy, matrix = Counter(), CpuHost.copy, definite(96)

    def counted(self, x, *, out):
        moved[id(out.base) in kept] += x.size
        return copy(self, x, out=out)

    with on_threads((1, 1), capacity=matrix.nbytes // 3), factor(mg.asarray(matrix), block=2) as f:
        kept = {id(slab.host) for slab in f._kept.states()[0].slabs()}
        f.solve(np.ones(96))  # The first solve also estimates the condition.
        monkeypatch.setattr(CpuHost, "copy", counted)
        f.solve(np.ones(96))
    assert matrix.size / 2 < moved[False] < 1.2 * matrix.size and not moved[True]


def test_whole_algorithms_page_too(peaks):
    matrix, tall = definite(18), random((200, 3))
    with on_threads((2, 2), capacity=8 * 60):
        a = mg.asarray(matrix, chunks=(18, 3))
        assert is_near(mg.matmul(a, a, block=3), matrix @ matrix, float)
        assert is_near(mg.expm(a, block=3), scipy.linalg.expm(matrix), float)
        assert is_near(mg.LDL(a, block=3).solve(matrix), np.eye(18), float)
        assert is_near(mg.eigvalsh(a[:6, :6], block=2), np.linalg.eigvalsh(matrix[:6, :6]), float)
    with on_threads((2, 1), capacity=8 * 60):
        q, r = mg.qr(mg.asarray(tall, chunks=(50, 3)))
        assert is_orthonormal(q) and is_near(wide(q) @ wide(r), tall, float)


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
    for call, expected in ((mg.expm, scipy.linalg.expm), (mg.eigvalsh, np.linalg.eigvalsh)):
        with mg.trace() as t:
            assert is_near(call(a), expected(matrix), float)
        assert t.to_frame().query("flops > 0").worker.nunique() == len(team.devices)


def test_spilling_makes_room_up_to_the_host_s_memory():
    room = MemoryBudget(capacity=50, free=20, with_spilling=100)
    assert room.refusal(90, 0, "w") is None and room.refusal(50, 10, "w") is None
    refusals = [room.refusal(*need, "w") for need in ((110, 0), (90, 10), (50, 30), (90, None))]
    assert [(r.needed, r.free) for r in refusals] == [(110, 100), (90, 50), (30, 20), (90, 20)]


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
