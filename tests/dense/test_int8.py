"""Updates in integers, forced on small matrices, beside float64 and an exact reference."""

from contextlib import contextmanager

import dask
import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.int8 import Rates
from multigpu.backend.protocol import Memory
from multigpu.backend.select import CPU, cuda_backend
from multigpu.dense.int8 import choice, residues
from multigpu.dense.matrix.grid import Grid
from tests.conftest import on_threads
from tests.support import (
    adjoint,
    backward_error,
    definite,
    eps,
    exact_product,
    lower_only,
    precise_expm,
    random,
    relative_error,
    unitary,
)

DOUBLE = pytest.mark.parametrize("dtype", [np.float64, np.complex128])
N = 150


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """A product then has several tiles and steps, and a factorization several groups."""
    monkeypatch.setattr(residues, "TILE", (40, 24))
    monkeypatch.setattr(choice, "DEPTHS", (64,))


@contextmanager
def shares(setting="always"):
    """Yield a list that gets the share of the flops that were done in integers."""
    found = []
    with dask.config.set({"multigpu.int8": setting}), mg.trace() as t:
        yield found
    frame = t.to_frame()
    found.append(frame.int8_flops.sum() / frame.flops.sum())


def both(call):
    """Return the results in integers and in float64, and the first one's share of integers."""
    with shares() as used:
        ours = mg.to_numpy(call())
    with shares(False) as unused:
        plain = mg.to_numpy(call())
    assert unused == [0]
    return ours, plain, used[0]


def graded(n, decades):
    return np.geomspace(10.0**-decades, 10.0**decades, n)[np.random.default_rng(0).permutation(n)]


def definite_families(dtype):
    q, points, d = unitary(N, dtype), np.sort(random(N)), graded(N, 20)
    kernel = (np.exp(-(np.subtract.outer(points, points) ** 2)) + 1e-11 * np.eye(N)).astype(dtype)
    return {
        "random": definite(N, dtype),
        "nearly singular": q * np.geomspace(1, 1e-13, N) @ adjoint(q),
        "graded kernel": d[:, None] * kernel * d,
        "nearly diagonal": np.eye(N) + 1e-9 * definite(N, dtype),
        "tiny": 1e-290 * definite(N, dtype),
        "huge": 1e300 * definite(N, dtype),
    }


@DOUBLE
@pytest.mark.parametrize("family", definite_families(float))
def test_cholesky_is_as_accurate_as_in_float64(here, dtype, family):
    a = definite_families(dtype)[family]
    *factors, share = both(lambda: mg.cholesky(here.put(a), block=16))
    d = np.sqrt(a.diagonal().real)
    ours, plain = (np.tril(abs(exact_product(l, adjoint(l)) - a) / np.outer(d, d)) for l in factors)
    assert share > 0.7 and ours.max() <= 2 * plain.max()
    assert np.linalg.norm(ours) <= 2 * np.linalg.norm(plain)


def general_families(dtype):
    a, b = random((20, 2000), dtype), random((2000, 20), dtype, 1)
    q, some = np.linalg.qr(b)[0], np.arange(20) % 3 > 0
    return {
        "random": (a, b),
        "positive": (abs(a).astype(dtype), abs(b)),
        "graded outside": (graded(20, 100)[:, None] * a, b * graded(20, 100)),
        "cancelling": (a - a @ q @ adjoint(q), b),
        "with zero rows": (a * some[:, None], b * some),
    }


@DOUBLE
@pytest.mark.parametrize("family", general_families(float))
def test_a_product_is_as_accurate_as_in_float64(here, monkeypatch, dtype, family):
    """The reference adds its terms one by one, as a GPU's large products do."""
    monkeypatch.setattr(choice, "DEPTHS", (1024,))
    a, b = general_families(dtype)[family]
    found, _, share = both(lambda: mg.matmul(here.put(a), here.put(b)))
    exact, sizes = exact_product(a, b), abs(a) @ abs(b)
    in_turn = np.cumsum(a[:, :, None] * b, axis=1)[:, -1]
    ours, plain = (abs(c - exact) / np.where(sizes, sizes, 1e-300) for c in (found, in_turn))
    assert share == 1 and ours.max() <= 2 * plain.max()


def flat(shape, dtype=np.float64, seed=0):
    """Its entries have moduli from 1 to 2, so that it passes the guard at any size."""
    x = random(shape, dtype, seed)
    return x / abs(x) * np.random.default_rng(seed).uniform(1, 2, shape)


def test_products_of_integers_stay_exact(here):
    a, b = (np.rint(1e6 * flat((N, N), seed=seed)) for seed in range(2))
    ours, _, share = both(lambda: mg.matmul(here.put(a), here.put(b)))
    assert share == 1 and (ours == a.astype(int) @ b.astype(int)).all()


def unsafe_pairs():
    a, b, d = flat((N, N)), flat((N, N), seed=1), graded(N, 12)
    decay = 0.5 ** abs(np.subtract.outer(*[np.arange(N)] * 2))
    one_row = a.copy()
    one_row[77] *= d
    return {
        "graded inside": (a * d, b / d[:, None]),
        "decaying": (a * decay, b * decay),
        "one row": (one_row, b / d[:, None]),
        "apart": (a * np.where(d > 1, 1, 1e-14), b * np.where(d > 1, 1e-14, 1)[:, None]),
        "out of range": (a * 1e-200, b * 1e200),
    }


@pytest.mark.parametrize("pair", unsafe_pairs())
def test_no_entry_of_a_product_loses_digits(here, pair):
    a, b = unsafe_pairs()[pair]
    ours, _, share = both(lambda: mg.matmul(here.put(a), here.put(b)))
    exact = a.astype(np.longdouble) @ b
    assert share < 0.5 and (abs(ours - exact) <= 8 * eps(float) * (abs(a) @ abs(b))).all()


def test_the_worst_product_that_passes_the_guard(here):
    """The large entries of each factor meet the small ones of the other."""
    levels = np.where(np.arange(64) % 2, 1, 0.04)
    a, b = (x * (1 + 0.01 * random((N, 64))) for x in (levels, -levels[::-1]))
    ours, _, share = both(lambda: mg.matmul(here.put(a), here.put(b.T)))
    errors = abs(ours - exact_product(a, b.T)) / (abs(a) @ abs(b.T))
    assert share == 1 and errors.max() < 8 * eps(float)


@DOUBLE
@pytest.mark.parametrize("decades", [0, 12])
def test_lu_is_as_accurate_as_in_float64_in_every_row(here, dtype, decades):
    """With rows of two sizes, the panel in which they meet must be left to float64."""
    a = flat((N, N), dtype) + N * np.eye(N)
    a = (np.where(np.arange(N) < 80, 10.0**decades, 1)[:, None] * a)[np.argsort(random(N))]

    def errors(setting):
        with shares(setting) as share:
            f = mg.LU(here.put(a), block=32)
        l, u = mg.to_numpy(f.L, f.U)
        return (abs(exact_product(l, u) - a[f.perm]) / abs(a[f.perm]).max(1)[:, None]).max(), share

    (ours, (share,)), (plain, _) = errors("always"), errors(False)
    assert share > 0.2 and ours <= 2 * plain


@DOUBLE
@pytest.mark.parametrize("norm", [1e-3, 0.05, 12])
def test_an_exponential_on_one_device_is_as_accurate_as_in_float64(here, dtype, norm):
    a = flat((64, 64), dtype) * (norm / 12)
    ours, plain, share = both(lambda: mg.expm(here.put(a)))
    exact = precise_expm(a)
    assert share > 0.5 and relative_error(ours, exact) <= 2 * relative_error(plain, exact)
    # The small entries beside the identity keep their digits too.
    assert relative_error(np.triu(ours, 1), np.triu(exact, 1)) < 5 * max(norm, 1) * eps(dtype)


def test_an_exponential_in_integers_stays_lazy(cluster):
    a = flat((64, 64)) / 8
    with shares() as share:
        placed = mg.asarray(a, chunks=40)
        with mg.trace() as before:
            e = mg.expm(placed)
        assert relative_error(e, precise_expm(a)) < 10 * eps(float)
    assert not before.to_frame().flops.sum() and share[0] > 0.5


def exponents_for_float64():
    signs = np.where(np.arange(32) % 2, 1.0, -1)
    return {
        "banded": np.eye(32, k=1) - np.eye(32, k=-1),
        "not finite": np.where(np.eye(32, k=5), np.nan, flat((32, 32))),
        "cancelling": 300 * np.outer(np.ones(32), signs) + flat((32, 32)) / 1000,
    }


@pytest.mark.parametrize("name", exponents_for_float64())
def test_an_exponential_that_integers_do_not_suit_is_unchanged(here, name):
    a = here.put(exponents_for_float64()[name])
    ours, plain, share = both(lambda: mg.expm(a))
    assert share == 0 and np.array_equal(ours, plain, equal_nan=True)


@DOUBLE
def test_every_grid(grid, dtype):
    n = 75
    a, b = definite(n, dtype), flat((n, n), dtype)
    with shares() as share, mg.Cholesky(mg.asarray(lower_only(a)), block=6) as f:
        assert abs(mg.to_numpy(f.L) - np.linalg.cholesky(a)).max() < 20 * eps(dtype)
    assert share[0] > 0.7
    with shares() as share:
        c = mg.matmul(mg.asarray(b), mg.asarray(b.T), block=16)
        assert abs(mg.to_numpy(c) - b @ b.T).max() < 10 * n * eps(dtype)
    assert share == [1]
    with shares() as share:
        x = mg.solve(mg.asarray(b + 100 * np.eye(n)), mg.asarray(b), block=16)
        assert backward_error(b + 100 * np.eye(n), x, b) < 10 * eps(dtype)
    assert share[0] > 0.2


@DOUBLE
@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_beyond_device_memory(here, monkeypatch, dtype, shape):
    monkeypatch.setattr(residues, "TILE", (64, 16))
    monkeypatch.setattr(choice, "DEPTHS", (32, 16))
    monkeypatch.setattr("multigpu.dense.matrix.paging._LENDABLE", 0.8)
    a = definite(500, dtype)
    with on_threads(shape, here.on_gpu, capacity=int(a.nbytes * 0.49 / shape[0])):
        with shares() as share:
            f = mg.Cholesky(mg.asarray(a), block=16)
        assert f._kept.on_host and share[0] > 0.7
        assert abs(mg.to_numpy(f.L) - np.linalg.cholesky(a)).max() < 1e-14


@pytest.mark.parametrize("shape", [(1, 1), (3, 2)])
@pytest.mark.parametrize("how", ["slightly", "negative", "zero", "outgrown", "overflowing"])
def test_the_failing_pivot_is_the_same(here, shape, how):
    """A later row outgrows its scale too, and must not disturb the earlier ones."""
    a, at = definite(60), 41
    a[55, :30] *= 1e6
    if how == "slightly":
        a[at, at] -= np.linalg.cholesky(a[:50, :50])[at, at] ** 2 * (1 + 1e-12)
    elif how in ("negative", "zero"):
        a[at, at] *= -(how == "negative")
    else:
        a[at, :30] *= 1e3 if how == "outgrown" else 1e250
    with on_threads(shape, here.on_gpu), dask.config.set({"multigpu.int8": "always"}):
        with pytest.raises(mg.NotPositiveDefiniteError) as caught:
            mg.cholesky(mg.asarray(a), block=8)
        assert caught.value.index == at


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_are_still_refused(here, bad):
    a = definite(40)
    a[30, 3] = bad
    with dask.config.set({"multigpu.int8": "always"}):
        for call in mg.cholesky, mg.lu, lambda x, block: mg.matmul(here.put(flat((40, 40))), x):
            with pytest.raises(ValueError, match="row 30, column 3"):
                call(here.put(a), block=8)


def test_the_setting_reaches_the_workers_and_a_kept_factor(cluster):
    a = flat((64, 64)) + 100 * np.eye(64)
    with shares() as share:
        f = mg.LU(mg.asarray(a), block=16)
    ours, plain, solved = both(lambda: f.solve(flat((64, 40))))
    assert share[0] > 0.3 and solved > 0.3 and abs(ours - plain).max() < 1e-16


def test_small_single_and_badly_set(here):
    with shares(True) as small:
        mg.cholesky(here.put(definite(40)), block=8)
    with shares() as single:
        mg.cholesky(here.put(definite(40, "f")), block=8)
    assert small == single == [0]
    with dask.config.set({"multigpu.int8": "no"}), pytest.raises(ValueError, match="int8 must"):
        mg.cholesky(definite(4))


def test_the_choice_follows_the_rates_and_the_memory(no_cluster, monkeypatch):
    """It is a depth, and the rows of a tile."""
    monkeypatch.setattr(residues, "TILE", (16384, 2048))

    def depth(float64_terms_a_second, free, n=32768):
        grid = Grid.alone(CPU, (n, n), np.dtype(float), int8=True)
        grid.placement = grid.placement._replace(backend="cuda")
        rates = Rates(1 / float64_terms_a_second, 24e-15, 4e-11)
        monkeypatch.setattr(CPU.int8, "rates", lambda: rates)
        monkeypatch.setattr(CPU, "memory", lambda: Memory(0, free))
        needs = {k: choice.Need([residues.Room(n, k)], (n, n, k)) for k in (8192, 2048)}
        found = choice.affordable(grid, grid.dtype, (n, n), needs, needs.get)
        return next(((each.depth, each.tile[0]) for each, _ in found), None)

    assert depth(25e12, 50e9) == (8192, 16384) and depth(25e12, 10e9) == (8192, 4096)
    assert depth(5e11, 6e9) == (2048, 4096)
    assert not any(
        [depth(25e12, 6e9), depth(25e12, 50e9, 2000), depth(5e11, 1e9), depth(1e14, 50e9)]
    )


def test_one_rank_without_the_memory_makes_all_take_float64(here, monkeypatch):
    allocate, a = residues.Residues.allocate, flat((64, 64))

    def unless_second(self):
        if self.grid.rank == 1:
            raise MemoryError
        allocate(self)

    monkeypatch.setattr(residues.Residues, "allocate", unless_second)
    with on_threads((2, 2), here.on_gpu), shares() as share:
        l = mg.cholesky(mg.matmul(mg.asarray(a), a.T, block=8), block=8)
    assert share == [0] and np.allclose(mg.to_numpy(l), np.linalg.cholesky(a @ a.T))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [mg.cholesky, mg.LU, mg.expm])
def test_what_just_fits_the_pool_in_float64_still_fits(no_cluster, function):
    import cupy

    pool, a = cupy.get_default_memory_pool(), cupy.asarray(flat((512, 512)) / 512)
    a += cupy.eye(512) * 4 * (function is not mg.expm)
    options = {} if function is mg.expm else {"block": 64}
    with shares() as roomy:
        function(a, **options)
    pool.free_all_blocks()
    with shares(False):
        function(a, **options)
    pool.set_limit(pool.total_bytes() + 2**19)
    try:
        pool.free_all_blocks()
        with shares():
            function(a, **options)
        assert cuda_backend().memory().free <= pool.get_limit() and roomy[0] > 0.2
    finally:
        pool.set_limit(0)
