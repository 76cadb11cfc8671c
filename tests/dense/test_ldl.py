import warnings

import numpy as np
import pytest
import scipy.io

import multigpu as mg
from multigpu.dense.factorizations import block_ldl, indefinite
from tests.support import (
    adjoint,
    backward_error,
    definite,
    eps,
    is_near,
    lower_only,
    random,
    wide,
    with_eigenvalues,
)


def is_quick(f):
    """Whether the factor is L D L^H, rather than the fallback."""
    return bool(f._summary)


def check(f, a, b):
    assert backward_error(a, f.solve(b), b) < len(a) * eps(a.dtype)
    (sign, log), expected = f.slogdet(), np.linalg.slogdet(wide(a))
    tolerance = 30 * len(a) * eps(a.dtype)
    assert sign == pytest.approx(expected.sign, abs=tolerance)
    assert log == pytest.approx(expected.logabsdet, abs=tolerance, rel=tolerance)


def indefinite_matrix(n, dtype):
    return with_eigenvalues(np.linspace(1, 3, n) * np.where(np.arange(n) % 3, 1, -1), dtype)


@pytest.mark.parametrize("block", [None, 16])
def test_hermitian(place, dtype, block):
    a = indefinite_matrix(45, dtype)
    with mg.LDL(place.put(lower_only(a), (20, 13)), block=block) as f:
        check(f, a, place.put(random((45, 2), dtype)))
        assert f.inertia == (30, 15, 0)
        assert is_quick(f) == bool(block or "threads" in place.name)
    for use in (lambda: f.inertia, f.slogdet, f.inv, lambda: f.solve(a)):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("block", [None, 16])
def test_complex_symmetric(place, block):
    g = random((45, 45), complex)
    a = g + g.T + 20j * np.eye(45)
    f = mg.LDL(place.put(lower_only(a)), hermitian=False, block=block)
    check(f, a, random(45))
    assert is_near(f.inv(), np.linalg.inv(a), float)
    assert is_quick(f) == bool(block or "threads" in place.name)
    with pytest.raises(ValueError, match="no inertia"):
        _ = f.inertia


@pytest.mark.parametrize("scale", [1, 1e-250, 1e250])
def test_saddle_points_with_a_leading_zero_block(here, scale):
    b = random((20, 43))
    a = np.block([[np.zeros((20, 20)), b], [b.T, definite(43)]]) * scale
    f = mg.LDL(here.put(a), block=8)
    check(f, a, random((63, 3)))
    assert f.inertia == (43, 20, 0)
    assert is_quick(f)


@pytest.mark.parametrize("n", [1, 2, 7, 32])
def test_a_zero_diagonal(here, n):
    a = np.kron([[0.0, 1], [1, 0]], np.eye(n))
    for matrix in (a, np.kron(np.eye(n), [[0.0, 1], [1, 0]])):
        f = mg.LDL(here.put(matrix), block=1)
        check(f, matrix, random(2 * n))
        assert f.inertia == (n, n, 0)


def test_eigenvalues_at_rounding_level_count_as_zero(place):
    a = with_eigenvalues(np.r_[-1, -1e-9, 0, 0, 1e-17, 1e-9, np.ones(6)], float)
    f = mg.LDL(place.put(a), block=6)
    assert f.inertia == (7, 2, 3)
    with pytest.warns(mg.IllConditionedWarning):
        f.solve(np.ones(12))


@pytest.mark.parametrize("block", [None, 4])
def test_a_singular_matrix_is_accepted_until_it_is_solved_with(here, block):
    f = mg.LDL(here.put(np.diag([1.0, -2, 3, 4, 5, 0, -7, 8, 9])), block=block)
    assert (f.inertia, f.slogdet()) == ((6, 2, 1), (0, -np.inf))
    with pytest.raises(mg.SingularMatrixError) as caught:
        f.solve(np.ones(9))
    assert caught.value.index == 5
    assert mg.LDL(here.put(np.zeros((9, 9))), block=block).inertia == (0, 0, 9)
    assert mg.LDL(here.put(np.zeros((0, 0))), block=block).inertia == (0, 0, 0)


@pytest.mark.parametrize(("leading", "quick"), [(1e-8, True), (1e-17, False)])
def test_growth_spoils_neither_determinant_nor_inertia(here, monkeypatch, leading, quick):
    monkeypatch.setattr(indefinite, "_LEVELS", 0)
    a = indefinite_matrix(17, float)
    a[:8, :8] *= leading
    f = mg.LDL(here.put(a), block=8)
    check(f, a, random(17))
    assert f.inertia[1] == (np.linalg.eigvalsh(a) < 0).sum()
    assert is_quick(f) == quick


def test_a_refinement_that_stalls_falls_back(here, monkeypatch):
    a = indefinite_matrix(20, float)
    f = mg.LDL(here.put(a), block=8)
    assert is_quick(f)
    monkeypatch.setattr(block_ldl, "_divide", lambda *args: None)
    check(f, a, random(20))
    assert f._lu is not None


def test_a_numpy_factor_follows_its_right_hand_sides(place):
    a, b = indefinite_matrix(20, np.float64), place.put(random((2, 20, 2), complex))
    x = mg.LDL(a, block=8).solve(b)
    assert type(x) is type(b)
    assert is_near(x, np.linalg.solve(a, wide(b)), float)


@pytest.mark.parametrize("block", [None, 64])
def test_an_optimal_control_problem(place, public_matrix, block):
    a = scipy.io.mmread(public_matrix("tumorAntiAngiogenesis_2"), spmatrix=False).toarray()
    f, b = mg.LDL(place.put(a), block=block), random(305)
    assert f.inertia == (183, 122, 0)
    assert backward_error(a, f.solve(b), b) < 305 * eps(float)


@pytest.mark.parametrize("shape", [(20, 20), (3, 6, 6)])
@pytest.mark.parametrize("assume_a", ["sym", "her"])
def test_solve_reads_the_lower_triangle(place, shape, assume_a):
    g, b = random(shape, complex), random((shape[-1], 2))
    a = g + (adjoint(g) if assume_a == "her" else g.swapaxes(-2, -1)) + 20 * np.eye(shape[-1])
    x = mg.solve(place.put(lower_only(a)), b, assume_a=assume_a, block=8)
    assert is_near(x, np.linalg.solve(a, b), float)


@pytest.mark.parametrize("decades", [6, 200])
def test_graded_matrices_keep_their_small_entries(here, decades):
    d = np.logspace(decades, -decades, 60) * (-1) ** np.arange(60)
    f = mg.LDL(here.put(np.diag(d)), block=8)
    assert f.slogdet() == pytest.approx((1, 0), abs=1e-10)
    with warnings.catch_warnings(action="ignore", category=mg.IllConditionedWarning):
        assert np.allclose(mg.to_numpy(f.solve(d)), 1, rtol=1e-14, atol=0)
