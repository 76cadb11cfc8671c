import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp

import multigpu as mg
from tests.sparse.matrices import given, poisson, read
from tests.support import adjoint, hermitian, wide, with_eigenvalues


def plate(n, dtype=float):
    """Most of its eigenvalues are double. With a complex dtype, so are its entries."""
    a = poisson(n)
    if np.dtype(dtype).kind == "c":
        phases = sp.diags_array(np.exp(1j * np.arange(n * n)))
        a = phases @ a @ phases.conj()
    return a.tocsr().astype(dtype)


def mass(n):
    """It is positive definite, but its diagonal does not dominate."""
    line = sp.diags_array([1.0, 4, 1], offsets=[-1, 0, 1], shape=(n, n))
    return sp.kron(line, line, format="csr") / 36


def dense(a):
    return wide(a.toarray() if sp.issparse(a) else a)


def check(a, w, v, k, which="smallest", m=None, rtol=1e-8):
    assert (w.dtype, v.dtype) == (np.finfo(a.dtype).dtype, a.dtype)
    a, m, w, v = dense(a), np.eye(a.shape[0]) if m is None else dense(m), wide(w), wide(v)
    exact, norm = scipy.linalg.eigvalsh(a, m), np.linalg.norm(a, 2)
    keys = {"smallest": exact, "largest": -exact, "magnitude": -abs(exact)}[which]
    assert w.shape == (k,) and (np.diff(w) >= 0).all()
    lengths = np.linalg.norm(v, axis=0)
    assert abs(w - np.sort(exact[np.argsort(keys)[:k]])).max() <= rtol * norm * lengths.max() ** 2
    assert (np.linalg.norm(a @ v - m @ v * w, axis=0) <= rtol * norm * lengths).all()
    assert abs(adjoint(v) @ m @ v - np.eye(k)).max() <= rtol


@pytest.mark.parametrize("which", ["smallest", "largest", "magnitude"])
def test_each_end(here, dtype, which):
    a, rtol = (
        plate(12, dtype) - 4.05 * sp.eye_array(144, dtype=dtype),
        1e-8 if dtype.char in "dD" else 2e-5,
    )
    w, v = mg.sparse.eigsh(given(here, a), 5, which=which, rtol=rtol)
    assert isinstance(v, here.xp.ndarray)
    check(a, w, v, 5, which, rtol=rtol)


@pytest.mark.parametrize("with_mass", [False, True])
@pytest.mark.parametrize("make", [None, mg.sparse.ic0])
def test_with_a_mass_matrix_and_a_preconditioner(place, with_mass, make):
    a, m = plate(9, complex), mass(9) if with_mass else None
    matrix = given(place, a)
    options = {"M": m, "preconditioner": make and make(matrix)}
    check(a, *mg.sparse.eigsh(matrix, 3, **options), 3, m=m)


def test_a_preconditioner_saves_steps(here):
    a, m = poisson(400, 1), sp.diags_array(np.linspace(1, 2, 400))
    options = {"M": given(here, m), "maxiter": 12}
    pairs = mg.sparse.eigsh(
        given(here, a), 2, preconditioner=mg.sparse.ilu0(given(here, a)), **options
    )
    check(a, *pairs, 2, m=m)
    with pytest.raises(mg.ConvergenceError, match=r"12 iterations.*raise maxiter") as caught:
        mg.sparse.eigsh(given(here, a), 2, **options)
    assert [x.shape for x in caught.value.result] == [(2,), (400, 2)]


DIAGONALS = {
    "one value": np.ones(200),
    "zero": np.zeros(200),
    "more copies than k": np.r_[np.full(30, 0.5), np.linspace(0.51, 2, 270)],
    "as many copies as k": np.r_[np.full(6, -1.0), np.linspace(-0.999, 2, 294)],
    "a cluster wider than the block": np.r_[1 + 1e-6 * np.arange(25), np.linspace(1.05, 3, 275)],
    "far from zero": 1e5 + np.linspace(0, 1, 300),
    "huge": np.linspace(1, 2, 200) * 1e300,
    "tiny": np.linspace(1, 2, 200) * 1e-300,
}


@pytest.mark.parametrize("name", DIAGONALS)
def test_awkward_spectra(here, name):
    scale = {"huge": 1e300, "tiny": 1e-300}.get(name, 1)
    a = sp.diags_array(np.random.default_rng(0).permutation(DIAGONALS[name])).tocsr()
    w, v = mg.sparse.eigsh(given(here, a), rtol=1e-10)
    check(a / scale, w / scale, v, 6, rtol=1e-10)


def test_a_slow_end_may_overtake_one_that_has_converged(here):
    a = sp.diags_array(np.r_[1, np.linspace(-1.0002, 0.1, 600)]).tocsr()
    check(a, *mg.sparse.eigsh(given(here, a), 1, which="magnitude"), 1, "magnitude")


@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 2), (5, 2), (33, 6), (40, 39)])
def test_any_k_of_a_small_matrix(place, n, k):
    a = poisson(n, 1) - 1.9 * sp.eye_array(n)
    check(a, *mg.sparse.eigsh(given(place, a), k, which="magnitude"), k, "magnitude")


def test_dense_operands_and_mixtures(place):
    a, m = hermitian((64, 64), complex), mass(8)
    check(a, *mg.sparse.eigsh(place.put(a, (20, 30)), 2, which="largest"), 2, "largest")
    a = with_eigenvalues(np.r_[-40, -20, np.linspace(0, 1, 62)], float)
    check(a, *mg.sparse.eigsh(place.put(a), 2, M=given(place, m)), 2, m=m)
    check(a, *mg.sparse.eigsh(given(place, sp.csr_array(a)), 2, M=place.put(m.toarray())), 2, m=m)


def test_blocked_storage_and_a_public_matrix(lazy, public_matrix):
    a = read(public_matrix("bcsstk03"))
    check(a, *mg.sparse.eigsh(mg.sparse.asarray(a, blocksize=4), 3, which="largest"), 3, "largest")


def one_negative_direction():
    """Its diagonal is positive, and so is its form on nearly every random vector."""
    m = sp.eye_array(400).tolil()
    m[311, 312] = m[312, 311] = 1.001
    return m.tocsr()


def test_an_indefinite_mass_matrix_is_refused(place):
    a, hidden = given(place, plate(20)), one_negative_direction()
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.sparse.eigsh(a, M=hidden)
    assert caught.value.index in (311, 312)
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.sparse.eigsh(a, M=sp.diags_array(1.0 * (np.arange(400) != 377)))
    assert caught.value.index == 377
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.sparse.eigsh(place.put(np.eye(400)), M=place.put(hidden.toarray()))
    assert caught.value.index in (311, 312)


def test_a_singular_mass_matrix_is_refused(here):
    m = poisson(100, 1).tolil()
    m[0, 0] = m[-1, -1] = 1
    with pytest.raises(mg.NotPositiveDefiniteError):
        mg.sparse.eigsh(given(here, plate(10)), M=given(here, m.tocsr()))


def test_wrong_matrices_are_named(place):
    a = plate(8)
    with pytest.raises(ValueError, match="A is not Hermitian; store both"):
        mg.sparse.eigsh(given(place, sp.tril(a, format="csr")))
    with pytest.raises(ValueError, match="M is not Hermitian"):
        mg.sparse.eigsh(given(place, a), M=sp.tril(mass(8)))
    with pytest.raises(ValueError, match="M holds nan at row 50, column 50"):
        mg.sparse.eigsh(given(place, a), M=sp.diags_array(np.where(np.arange(64) == 50, np.nan, 1)))
    with pytest.raises(ValueError, match="preconditioner is not positive definite"):
        mg.sparse.eigsh(given(place, -a), preconditioner=mg.sparse.jacobi(given(place, -a)))


def test_a_tolerance_below_rounding_is_explained(here):
    with pytest.raises(mg.ConvergenceError, match="float32 allows no less"):
        mg.sparse.eigsh(given(here, plate(10, np.float32)), 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"k": k}, "k must") for k in (0, 10, 1.5, None)),
        ({"which": "LM"}, "which must"),
        ({"rtol": -1}, "rtol must"),
        ({"maxiter": 0}, "maxiter must"),
        ({"M": sp.eye_array(8)}, "shape of A"),
        ({"A": np.ones((9, 8))}, "square"),
        ({"which": "largest", "preconditioner": mg.sparse.jacobi(plate(3))}, "only with"),
    ],
)
def test_bad_arguments_are_refused_before_the_entries_are_read(options, words):
    with pytest.raises(ValueError, match=words):
        mg.sparse.eigsh(**{"A": plate(3) * np.nan, **options})


def light_half(n, weight):
    """The lowest modes are in the half that has little mass."""
    line, one = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n)), sp.eye_array(n)
    pair = [sp.block_diag([x, weight * y], "csr") for x, y in ((line + one, line), (one, one))]
    return *pair, scipy.linalg.eigvalsh(line.toarray())[:3]


@pytest.mark.parametrize("make", [None, mg.sparse.ic0])
def test_units_do_not_hide_a_mode(place, make):
    a, m, lowest = light_half(20, 1e-18)
    w, v = mg.sparse.eigsh(x := given(place, a), 3, M=m, preconditioner=make and make(x))
    np.testing.assert_allclose(wide(w), lowest, rtol=1e-10)
    np.testing.assert_allclose(wide(v).T @ m @ wide(v), np.eye(3), atol=1e-10)
    w, _ = mg.sparse.eigsh(place.put(a.toarray()), 3, M=place.put(m.toarray()))
    np.testing.assert_allclose(wide(w), lowest, rtol=1e-10)


def test_a_light_mode_that_no_scaling_reveals_is_not_missed(here):
    a, m, lowest = light_half(40, 1e-9)
    turn = sp.kron([[0.6, 0.8], [-0.8, 0.6]], sp.eye_array(40))
    w, _ = mg.sparse.eigsh(given(here, turn @ a @ turn.T), 3, M=given(here, turn @ m @ turn.T))
    np.testing.assert_allclose(wide(w), lowest, rtol=1e-3)


def test_an_ill_conditioned_mass_matrix_is_accepted(here):
    m = np.exp(-(np.subtract.outer(*[np.arange(49.0)] * 2) ** 2) / 6)
    w, _ = mg.sparse.eigsh(given(here, plate(7)), 2, M=given(here, sp.csr_array(m)))
    np.testing.assert_allclose(wide(w), scipy.linalg.eigvalsh(dense(plate(7)), m)[:2], rtol=1e-8)


def test_a_preconditioner_of_any_scale(here):
    a = plate(8, "f")
    inverse = mg.sparse.ic0(given(here, a * np.float32(1e-20)))
    check(a, *mg.sparse.eigsh(given(here, a), 3, preconditioner=inverse, rtol=1e-5), 3, rtol=1e-5)


def test_a_loose_tolerance_asks_no_more_of_orthogonality(here):
    star = sp.coo_array((np.ones(299, "f"), ([0] * 299, range(1, 300))), shape=(300, 300))
    a = sp.csr_array(star + star.T)
    check(
        a, *mg.sparse.eigsh(given(here, a), 6, which="largest", rtol=1e-3), 6, "largest", rtol=1e-3
    )
