"""Lazy operands beyond the devices' memory, whose chunks are computed as a run reads them."""

import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest

import multigpu as mg
from multigpu.runtime.cluster.workers import Workers
from tests.conftest import on_threads
from tests.support import backward_error, definite, eps, is_near, random

N = 60
MATRIX, B = definite(N), random(N)


class Watched:
    """A lazy `MATRIX` that counts how often each chunk is made, and how many exist at once."""

    def __init__(self, chunks):
        self.made, self.most, self._alive = Counter(), 0, weakref.WeakValueDictionary()
        chunks = da.core.normalize_chunks(chunks, MATRIX.shape)
        self.array = da.map_blocks(
            lambda block_info: self._make(block_info),
            chunks=chunks,
            meta=MATRIX[:0, :0],
            name=str(id(self)),
        )

    def _make(self, block_info):
        where = tuple(block_info[None]["array-location"])
        self._alive[where] = chunk = MATRIX[tuple(slice(*ends) for ends in where)].copy()
        self.made[where] += 1
        self.most = max(self.most, len(self._alive))
        return chunk


@pytest.mark.parametrize("grid", [(1, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("chunks", [(N, 4), (3, N), (10, 7)])
@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU, mg.QR])
def test_each_chunk_is_made_once_and_dropped(grid, chunks, factor):
    a, ranks = Watched(chunks), grid[0] * grid[1]
    with on_threads(grid, capacity=MATRIX.nbytes // (2 * ranks)), factor(a.array, block=6) as f:
        assert backward_error(MATRIX, f.solve(B), B) < N * eps(float)
    assert set(a.made.values()) == {1} and a.most <= 2 * ranks


def test_cholesky_makes_no_chunk_above_the_diagonal():
    a = Watched(12)
    with on_threads((1, 2), capacity=MATRIX.nbytes // 4):
        mg.Cholesky(a.array, block=6)
    assert len(a.made) == 15


@pytest.mark.parametrize("grid", [(1, 1), (2, 2)])
@pytest.mark.parametrize("other", [B, MATRIX], ids=["vector", "matrix"])
def test_products(grid, other):
    with on_threads(grid, capacity=MATRIX.nbytes // (grid[0] * grid[1]) * 3 // 4):
        a = Watched((10, 7))
        assert is_near(mg.matmul(2 * a.array[1:], other, block=6), 2 * MATRIX[1:] @ other, float)
        assert is_near(mg.matmul(other, a.array[:, 1:], block=6), other @ MATRIX[:, 1:], float)


def test_a_large_shared_input_is_computed_only_once():
    a = Watched(12)
    with on_threads((1, 2), capacity=MATRIX.nbytes // 4):
        x = mg.solve(a.array + a.array.T, B, block=6)
    assert backward_error(2 * MATRIX, x, B) < N * eps(float) and set(a.made.values()) == {1}


def test_a_chunk_of_the_wrong_shape_is_refused():
    a = Watched(12).array.map_blocks(lambda chunk: chunk[1:], dtype=float)
    with (
        on_threads((1, 2), capacity=MATRIX.nbytes // 4),
        pytest.raises(ValueError, match="declares"),
    ):
        mg.LU(a, block=6)


def test_small_inputs_on_the_workers_are_shared(cluster, monkeypatch):
    x = mg.asarray(points := np.linspace(0, 9, N), chunks=12)
    monkeypatch.setattr(Workers, "capacity", lambda self, on: MATRIX.nbytes * 3 // (2 * len(on)))
    monkeypatch.setattr(cluster.client, "persist", None)
    centred = x - x.mean()
    a = da.exp(-abs(centred[:, None] - x)) + da.eye(N, chunks=12)
    with mg.LU(a, block=6) as f:
        monkeypatch.undo()
        expected = np.exp(-abs(points[:, None] - points.mean() - points)) + np.eye(N)
        assert backward_error(expected, f.solve(B), B) < N * eps(float)


def test_asarray_makes_each_chunk_in_its_place(team, monkeypatch):
    monkeypatch.setattr(Workers, "capacity", lambda self, on: MATRIX.nbytes // len(on))
    monkeypatch.setattr(team.client, "persist", None)
    placed = mg.asarray(2 * da.eye(N, chunks=12)[1:])
    monkeypatch.undo()
    assert np.array_equal(mg.to_numpy(placed), 2 * np.eye(N)[1:])


def test_a_chunk_that_is_read_twice_draws_the_same_numbers():
    def drawn():
        return da.random.default_rng(0).choice(9, (N, N), chunks=(N, 6)) - 4.0

    lower = np.tril(drawn().compute())
    with on_threads((1, 2), capacity=MATRIX.nbytes // 2):
        x = mg.solve(drawn(), B, assume_a="sym", block=6)
    assert backward_error(lower + np.tril(lower, -1).T, x, B) < N * eps(float)


def test_what_needs_the_scheduler_is_left_to_it(team, monkeypatch, tmp_path):
    def flaky(chunk, block_id):
        if not (mark := tmp_path / str(block_id)).exists():
            mark.touch()
            raise OSError("the disk is busy")
        return chunk

    monkeypatch.setattr(Workers, "capacity", lambda self, on: MATRIX.nbytes // len(on))
    eye = da.eye(N, chunks=20)
    with dask.annotate(retries=1):
        retried = eye.map_blocks(flaky, meta=eye._meta)
    with dask.config.set({"optimization.fuse.active": False}):
        for a in (retried, eye.rechunk((N, 6), method="p2p")):
            assert is_near(mg.matmul(a, B), B, float)
