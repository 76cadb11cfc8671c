"""Several right-hand sides, MINRES and LSMR."""

import numpy as np
import pytest
import scipy.sparse as sp

import multigpu as mg
from tests.conftest import on_threads
from tests.sparse.matrices import dominant, given, phased, poisson, reachable, residual, scattered
from tests.support import random, wide

METHODS = ["cg", "gmres", "bicgstab", "minres", "lsmr"]


def worst(m, x, b):
    return max(residual(m, u, v) for u, v in zip(wide(x).T, b.T, strict=True) if v.any())


@pytest.mark.parametrize("method", METHODS)
def test_each_column_is_judged_by_its_own_residual(here, dtype, method):
    m, rtol = phased(poisson(9) + sp.eye_array(81), dtype)[0], reachable(dtype)
    b = random((81, 4), dtype) * np.array([1e-15, 1, 0, 1e15], dtype)
    b[:, 1] = np.linalg.eigh(m.toarray())[1][:, 0]  # It is solved in one step.
    s = mg.sparse.solve(given(here, m), b, method=method, rtol=rtol)
    assert (s.x.shape, s.x.dtype) == (b.shape, dtype) and not wide(s.x)[:, 2].any()
    assert worst(m, s.x, b) <= rtol
    assert s.residuals[-1] == pytest.approx(worst(m, s.x, b), rel=0.05)


@pytest.mark.parametrize("count", [0, 1, 3, 16, 37])
def test_any_number_of_columns_with_a_guess(place, count):
    m, b = poisson(8), random((64, count), float)
    options = {"preconditioner": mg.sparse.ic0(a := given(place, m)), "x0": b[::-1]}
    x = wide(mg.sparse.solve(a, place.put(b), rtol=1e-12, **options).x)
    np.testing.assert_allclose(x, np.linalg.solve(m.toarray(), b), atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_on_several_ranks(here, method):
    m, b = dominant(50, complex, hermitian=method in ("cg", "minres")), random((50, 4), complex)
    with on_threads((3, 1), here.on_gpu):
        inverse = None if method == "lsmr" else mg.sparse.jacobi(m)
        s = mg.sparse.solve(mg.sparse.asarray(m), b, method=method, preconditioner=inverse)
        assert worst(m, s.x, b) <= 1e-8


def test_the_column_that_fails_is_named(here):
    m, b = sp.diags_array(np.arange(1.0, 41), format="csr"), np.eye(40, 4)
    b[:, 2] = 1
    with pytest.raises(mg.ConvergenceError, match="in column 2") as caught:
        mg.sparse.solve(given(here, m), b, maxiter=3)
    assert wide(caught.value.result.x)[1, 1] == pytest.approx(0.5)


@pytest.mark.parametrize("preconditioned", [False, True])
def test_minres_solves_an_indefinite_system(place, preconditioned):
    m, b = sp.csr_array(poisson(10) - 1.7 * sp.eye_array(100)), random((100,), float)
    inverse = mg.sparse.ic0(poisson(10)) if preconditioned else None
    s = mg.sparse.solve(given(place, m), b, method="minres", preconditioner=inverse)
    assert residual(m, s.x, b) <= 1e-8 and s.iterations <= 100


@pytest.mark.parametrize("fault", ["not Hermitian", "indefinite preconditioner", "no solution"])
def test_minres_is_not_silently_wrong(here, fault):
    signs = sp.diags_array((-1.0) ** np.arange(36), format="csr")
    m, inverse = {
        "not Hermitian": (sp.eye_array(36, k=1) + sp.eye_array(36, k=-35), None),
        "indefinite preconditioner": (poisson(6), signs),
        "no solution": (signs + sp.eye_array(36), None),
    }[fault]
    with pytest.raises(mg.ConvergenceError):
        a, b = given(here, m.tocsr()), random((36,), float)
        mg.sparse.solve(a, b, method="minres", preconditioner=inverse, maxiter=30)


@pytest.mark.parametrize("shape", [(60, 20), (20, 60), (30, 30), (40, 1), (1, 40)])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_lsmr_gives_the_shortest_least_squares_solution(place, shape, scale):
    m = scattered(shape, complex, density=0.4) if min(shape) > 1 else sp.csr_array(np.ones(shape))
    b = random((shape[0], 2), complex)
    s = mg.sparse.solve(given(place, m * scale), b, method="lsmr", rtol=1e-12)
    np.testing.assert_allclose(wide(s.x) * scale, np.linalg.lstsq(m.toarray(), b)[0], atol=1e-8)


def test_lsmr_does_not_mistake_a_small_singular_value_for_none(here):
    s = mg.sparse.solve(given(here, sp.diags_array([1e9, 1.0])), np.ones(2), method="lsmr")
    np.testing.assert_allclose(wide(s.x), [1e-9, 1], rtol=1e-7)
    m, b = poisson(60, 1) @ poisson(60, 1), np.ones(60)
    s = mg.sparse.solve(given(here, m), b, method="lsmr", rtol=1e-4, maxiter=5000)
    assert residual(m, s.x, b) <= 1e-4


def test_lsmr_refuses_and_fails_clearly(here):
    a, b = given(here, scattered((60, 20))), random((60,), float)
    with pytest.raises(mg.ConvergenceError, match="raise maxiter"):
        mg.sparse.solve(a, b, method="lsmr", maxiter=2)
    with pytest.raises(ValueError, match="no preconditioner"):
        mg.sparse.solve(a, b, method="lsmr", preconditioner=np.eye(20))
    with pytest.raises(ValueError, match="square"):
        mg.sparse.solve(a, b)
