"""Functions and dense arrays, as the matrix and as the preconditioner."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg

import multigpu as mg
from tests.conftest import on_threads
from tests.sparse.matrices import dominant, given, is_close, ours, poisson, residual, scattered
from tests.support import adjoint, random, wide


def function_of(m):
    def rows_of(a):
        return lambda x, start, stop: np.asarray(a[start:stop], like=x) @ x

    a = m.toarray()
    return mg.sparse.operator(rows_of(a), a.shape, dtype=a.dtype, adjoint=rows_of(adjoint(a)))


@pytest.mark.parametrize("kind", ["function", "dense"])
def test_every_solver_takes_it(place, kind):
    m, b = dominant(30, complex, hermitian=True), random((30, 2), complex)
    a, dense = function_of(m) if kind == "function" else place.put(m.toarray()), m.toarray()
    for method in "cg", "gmres", "bicgstab", "minres", "lsmr":
        assert residual(m, mg.sparse.solve(a, place.put(b), method=method).x, b) <= 1e-8
    y = mg.sparse.expm_multiply(a, place.put(b), t=-0.1j)
    assert is_close(y, scipy.linalg.expm(-0.1j * dense) @ b, 100)
    w = np.linalg.eigvalsh(dense)
    np.testing.assert_allclose(wide(mg.sparse.eigsh(a, 2)[0]), w[:2])
    np.testing.assert_allclose(wide(mg.sparse.svds(a, 2)[1]), w[:-3:-1])


@pytest.mark.parametrize("kind", [function_of, lambda m: m, lambda m: m.toarray()])
def test_a_preconditioner_is_applied_as_the_inverse(place, kind):
    m, b = poisson(6), random((36,), float)
    inverse = kind(scipy.sparse.csr_array(np.linalg.inv(m.toarray())))
    s = mg.sparse.solve(given(place, m), b, preconditioner=inverse)
    assert s.iterations == 1 and residual(m, s.x, b) < 1e-13


def test_our_preconditioner_serves_a_function(place):
    m, b = poisson(20), random((400,), float)
    inverse = mg.sparse.amg(given(place, m))
    assert (
        residual(m, mg.sparse.solve(function_of(m), b, preconditioner=inverse, maxiter=12).x, b)
        <= 1e-8
    )


@pytest.mark.parametrize("role", ["A", "preconditioner"])
def test_an_error_in_a_function_arrives_as_itself(place, role):
    def rows(x, start, stop):
        if stop == 36:
            raise KeyError("no such cell")
        return x[start:stop]

    a, failing = given(place, poisson(6)), mg.sparse.operator(rows, (36, 36))
    with pytest.raises(KeyError, match="no such cell"):
        mg.sparse.solve(b=place.put(np.ones(36)), **{"A": a, role: failing})
    assert mg.sparse.solve(a, np.ones(36)).residuals[-1] <= 1e-8


@pytest.mark.parametrize(
    ("rows", "error", "words"),
    [
        (lambda x, start, stop: x, ValueError, r"must return the shape \(4,\), not \(8,\)"),
        (lambda x, start, stop: None, TypeError, "not NoneType"),
        (lambda x, start, stop: 1j * x[start:stop], TypeError, "give the operator that dtype"),
        (
            lambda x, start, stop: np.nan * x[start:stop],
            ValueError,
            "product of A with a random vector holds nan",
        ),
    ],
)
def test_a_function_that_returns_the_wrong_thing(here, rows, error, words):
    with on_threads((2, 1), here.on_gpu), pytest.raises(error, match=words):
        mg.sparse.solve(mg.sparse.operator(rows, (8, 8)), mg.asarray(np.ones(8)))


def test_a_wrong_adjoint_is_refused(here):
    def rows(x, start, stop):
        return (x + np.roll(x, 1) / 2)[start:stop]

    with pytest.raises(ValueError, match="adjoint of A is not"):
        mg.sparse.solve(
            mg.sparse.operator(rows, (9, 9), adjoint=rows), here.put(np.ones(9)), method="lsmr"
        )


@pytest.mark.parametrize("method", ["cg", "gmres", "minres", "lsmr"])
@pytest.mark.parametrize(("dtype", "scale"), [("d", 1e-200), ("d", 1e200), ("f", 1e19)])
def test_a_function_of_any_scale(here, method, dtype, scale):
    m, b = (scale * poisson(3)).astype(dtype), random((9,), dtype)
    x = mg.sparse.solve(function_of(m), here.put(b), method=method, rtol=1e-5).x
    assert residual(m, x, b) <= 1e-5


@pytest.mark.parametrize("method", ["cg", "lsmr"])
def test_single_precision_does_not_hide_a_residual(here, method):
    a, b = np.float32([[3]]), here.put(np.float32([1]))
    for given_a in here.put(a), given(here, scipy.sparse.csr_array(a)):
        with pytest.raises(mg.ConvergenceError, match="float32 allows no less"):
            mg.sparse.solve(given_a, b, method=method, rtol=1e-12)


def test_a_fast_decay_keeps_its_digits(here):
    m, b = poisson(3).toarray(), random((9,), float)
    y = mg.sparse.expm_multiply(here.put(m - 600 * np.eye(9)), b, t=Fraction(1, 2))
    assert is_close(y, np.exp(-300) * scipy.linalg.expm(m / 2) @ b, 1000)


def test_bad_operators():
    with pytest.raises(TypeError, match=r"mg\.sparse\.operator"):
        mg.sparse.solve(lambda x: x, np.ones(2))
    with pytest.raises(ValueError, match="needs the adjoint"):
        mg.sparse.svds(mg.sparse.operator(print, (9, 9)))
    with pytest.raises(ValueError, match="shape"):
        mg.sparse.operator(print, (-1, 2))


def test_a_linear_operator_works_in_this_process(here):
    m, b = poisson(6), random((36, 2), float)
    if here.on_gpu:
        from cupyx.scipy.sparse.linalg import aslinearoperator
    else:
        aslinearoperator = scipy.sparse.linalg.aslinearoperator
    a = aslinearoperator(given(here, m))
    assert (
        residual(m, mg.sparse.solve(a, here.put(b), preconditioner=a, method="gmres").x, b) < 1e-8
    )


def test_scipy_takes_our_array_as_an_operator(place):
    m, x = scattered((12, 9), complex), random((12, 2), complex)
    a = scipy.sparse.linalg.aslinearoperator(ours(place, m))
    assert is_close(a @ x[:9], m @ x[:9]) and is_close(a.H @ x, m.conj().T @ x)
    assert is_close(a.rmatvec(x[:, 0]), m.conj().T @ x[:, 0])


@pytest.mark.parametrize("times", [[0.5, 0, -0.2, 2, 0.5], [1j, 0.3], []])
def test_the_exponential_at_many_times(place, times):
    m, b = scattered((20, 20)), random((20, 2), float)
    found = wide(mg.sparse.expm_multiply(given(place, m), b, t=times))
    assert found.shape == (len(times), 20, 2)
    for y, t in zip(found, times, strict=True):
        np.testing.assert_allclose(y, scipy.linalg.expm(t * m.toarray()) @ b, atol=1e-12)
