"""Singular band systems whose pivots look sound, and regular ones whose solutions are as large."""

from itertools import product

import numpy as np
import pytest

import multigpu as mg
from tests.batched.bands import backward_error, solve, systems
from tests.support import eps, random


def drifting(n, dtype):
    """Generators of random walks with free ends, their transposes, and their symmetric forms."""
    rows, rng, found = np.arange(n), np.random.default_rng(0), []
    for p in (0.25, 0.45, 0.625, 0.7, 0.75):
        converging = np.where(rows < n // 2, p, 1 - p)
        for back, noise in ((p, 0), (p, 1), (converging, 0)):
            dl = -back * (1 + noise * rng.random(n)) * (rows > 0)
            du = (back - 1) * (1 + noise * rng.random(n)) * (rows < n - 1)
            d, mean = -(dl + du), -np.sqrt(du * np.roll(dl, -1))
            found += [
                (dl, d, du),
                (np.roll(du, 1), d, np.roll(dl, -1)),
                (np.roll(mean, 1), d, mean),
            ]
    return [*np.array(found, dtype).swapaxes(0, 1), random((len(found), n), dtype)]


def as_band(place, lower, dl, d, du, b, **options):
    ab = np.stack([np.roll(du, 1, -1), d, np.roll(dl, -1, -1), *[0 * d] * (lower - 1)], -2)
    sides = np.stack([0 * b, b], -1)
    return mg.to_numpy(mg.solve_banded((lower, 1), place.put(ab), sides, **options))[..., 1]


def as_blocks(place, dl, d, du, b, **options):
    blocks = (place.put(v[..., None, None]) for v in (dl, d, du))
    return mg.to_numpy(mg.solve_block_tridiagonal(*blocks, b[..., None], **options))[..., 0]


def on_leading_axis(place, *operands, **options):
    return solve(place, *(v.T.copy() for v in operands), axis=0, **options).T


SOLVERS = {
    "tridiagonal": solve,
    "leading axis": on_leading_axis,
    "periodic": lambda *given, **options: solve(*given, periodic=True, **options),
    "pentadiagonal": lambda at, dl, d, du, b, **options: solve(at, 0, dl, d, du, 0, b, **options),
    "band": lambda at, *given, **options: as_band(at, 3, *given, **options),
    "wide band": lambda at, *given, **options: as_band(at, 18, *given, **options),
    "blocks": as_blocks,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_drift_between_free_ends_is_singular(here, dtype, name):
    for n in (8, 30, 100, 1500, 5000)[: 3 if name == "wide band" else 5]:
        x = SOLVERS[name](here, *drifting(n, dtype), on_singular="nan")
        assert np.isnan(x).all(), n


def test_drift_along_a_leading_axis_of_many_systems(here, monkeypatch):
    if here.on_gpu:
        monkeypatch.setattr("multigpu.backend.cuda.tilings.SWEPT_FROM", 2)
    assert np.isnan(on_leading_axis(here, *drifting(1203, float), on_singular="nan")).all()


def among_regular(n, dtype=float):
    """Systems (1, 2) and (2, 0) are singular, and none of their pivots is small."""
    operands = systems((3, 4, n), dtype)
    for x, singular in zip(operands, drifting(n, dtype), strict=True):
        x[1, 2] = x[2, 0] = singular[34]
    operands[0][..., 0] = operands[2][..., -1] = 0
    return operands


def check_only_the_singular_are_nan(operands, x):
    good = ~np.isnan(x).any(axis=-1)
    assert np.argwhere(~good).tolist() == [[1, 2], [2, 0]] and np.isnan(x[~good]).all()
    assert backward_error(*(v[good] for v in (*operands, x))) < 16 * eps(float)


@pytest.mark.parametrize("name", [name for name in SOLVERS if name != "leading axis"])
def test_the_first_is_named_and_the_others_are_solved(here, name):
    operands = among_regular(60)
    with pytest.raises(mg.SingularMatrixError) as caught:
        SOLVERS[name](here, *operands)
    assert caught.value.batch_index == (1, 2)
    check_only_the_singular_are_nan(operands, SOLVERS[name](here, *operands, on_singular="nan"))


def test_drift_that_chunks_cut(lazy):
    for (n, pieces), dtype in product(((30, 2), (100, 3)), ("float32", "complex128")):
        x = solve(lazy, *drifting(n, dtype), chunks=(-1, -(-n // pieces)), on_singular="nan")
        assert np.isnan(x).all()
    operands = among_regular(60)
    with pytest.raises(mg.SingularMatrixError) as caught:
        solve(lazy, *operands, chunks=(3, 4, 25))
    assert caught.value.batch_index == (1, 2)
    check_only_the_singular_are_nan(
        operands, solve(lazy, *operands, chunks=(2, 4, 25), on_singular="nan")
    )


def test_diagonals_on_the_host_are_judged_too(lazy):
    *diagonals, b = (x[1, 2] for x in among_regular(60))
    with pytest.raises(mg.SingularMatrixError):
        mg.to_numpy(mg.solve_tridiagonal(*diagonals, lazy.put(b, 25)))


def test_drift_across_the_slabs_of_a_time_loop(team):
    def step(b, dl, d, du):
        return mg.solve_tridiagonal(dl, d, du, b, axis=0, on_singular="nan")

    operands = among_regular(60)
    *diagonals, b = (mg.asarray(np.moveaxis(v, -1, 0)) for v in operands)
    x = mg.to_numpy(mg.iterate(step, b, *diagonals, steps=1))
    check_only_the_singular_are_nan(operands, np.moveaxis(x, 0, -1))


@pytest.mark.parametrize("name", SOLVERS)
def test_large_solutions_that_are_right_are_kept(here, name):
    n, rows = 48, np.arange(48)
    b, ones = np.abs(random((1, n))), np.ones((1, n))
    x = SOLVERS[name](here, -2 * ones * (rows > 0), ones, 0 * ones, b)
    np.testing.assert_allclose(x[0], np.tril(2.0 ** (rows[:, None] - rows)) @ b[0], 1e-12)

    dl, d, du, b = systems((1, n))
    dl[:, 0] = du[:, -1] = 0
    units = np.where(rows == 20, 2.0**-48, 1)
    x = SOLVERS[name](here, dl * np.roll(units, 1), d * units, du * np.roll(units, -1), b)
    assert backward_error(dl, d, du, b, x * units) < 16 * eps(float)


@pytest.mark.parametrize("chunks", [-1, 700])
def test_a_long_laplacian_in_single_precision_is_regular(lazy, chunks):
    i = np.arange(1, 2001)
    x = solve(lazy, -1, 2, -1, np.ones(2000, np.float32), chunks=chunks)
    assert np.abs(x - i * (2001 - i) / 2).max() < eps(np.float32) * 2000**2 * x.max()
