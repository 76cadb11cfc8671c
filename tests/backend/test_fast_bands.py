"""The fast band kernels by themselves. Elsewhere, the careful path would mend their mistakes."""

import numpy as np
import pytest

import multigpu as mg
from tests.batched.bands import backward_error, solver, systems
from tests.support import eps, random

pytestmark = pytest.mark.gpu


@pytest.fixture
def put(no_cluster, monkeypatch):
    """Interleaved systems that do not fit one pass take the sweeps, however few they are."""
    import cupy

    from multigpu.backend.cuda import tilings

    monkeypatch.setattr(tilings, "SWEPT_FROM", 2)
    tilings.in_sweeps.cache_clear()
    yield cupy.asarray
    tilings.in_sweeps.cache_clear()


@pytest.mark.parametrize("diagonals", [3, 5])
@pytest.mark.parametrize(("n", "axis"), [(17, 1), (100, 1), (1000, 1), (2048, 0), (2051, 0)])
def test_dominant_systems_need_no_second_solve(put, monkeypatch, dtype, diagonals, n, axis):
    for careful in ("_solve_pivoting", "_solve_by_rotations"):
        monkeypatch.delattr(f"multigpu.backend.cuda.banded.{careful}")
    operands = systems((70, n) if axis else (n, 70), dtype, diagonals=diagonals)
    x = solver(operands)(*map(put, operands), axis=axis)
    assert backward_error(*operands, x, axis=axis) < 16 * eps(dtype)


@pytest.mark.parametrize("diagonals", [3, 5])
def test_sweeps_hand_over_what_they_cannot_solve(put, diagonals):
    operands = systems((2051, 20), dominant=False, diagonals=diagonals)
    operands[-1][700, 3] = np.nan
    x, good = mg.to_numpy(solver(operands)(*map(put, operands), axis=0)), np.arange(20) != 3
    assert np.isnan(x[:, 3]).all()
    assert backward_error(*(v[:, good] for v in (*operands, x)), axis=0) < 64 * eps(float)


def test_sweeps_notice_a_null_space(put):
    free_ends = np.r_[1, np.full(2049, 2), 1]
    with pytest.raises(mg.SingularMatrixError):
        mg.solve_tridiagonal(-0.3, 0.3 * free_ends, -0.3, put(random((2051, 20))), axis=0)


@pytest.mark.parametrize(("shape", "axis"), [((1024,), 0), ((3, 4099), 1), ((1500, 5), 0)])
@pytest.mark.parametrize(("diagonals", "options"), [(3, {}), (3, {"periodic": True}), (5, {})])
def test_long_systems_that_need_pivoting_are_rotated(
    put, monkeypatch, dtype, diagonals, options, shape, axis
):
    monkeypatch.delattr("multigpu.backend.cuda.banded._solve_pivoting")
    operands = systems(shape, dtype, dominant=False, diagonals=diagonals)
    if len(shape) == 1 and diagonals == 3 and not options:  # Any odd part of this is singular.
        operands[:3] = (np.full(shape, value, dtype) for value in (1, 0, 1))
    x = solver(operands)(*map(put, operands), axis=axis, **options)
    assert backward_error(*operands, x, axis=axis, **options) < 16 * eps(dtype)
