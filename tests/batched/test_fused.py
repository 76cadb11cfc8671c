"""Each function of stacks at the sizes where its GPU kernels change shape, beside LAPACK."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from multigpu.backend.fused_protocol import Fused
from multigpu.backend.select import CPU
from tests.support import (
    adjoint,
    eps,
    is_near,
    is_orthonormal,
    lower_only,
    random,
    spectra,
    wide,
    with_eigenvalues,
    with_singular_values,
)

ORDERS = [1, 2, 3, 4, 6, 8, 11, 16, 17, 32, 33, 70]
SHAPES = [(1, 1), (3, 3), (2, 7), (8, 8), (9, 4), (32, 1), (17, 20), (32, 32), (40, 9), (33, 50)]


def count_for(n):
    """Several warps of matrices, the last of them not full."""
    return 131 if n < 5 else 19 if n < 17 else 5


def is_solved(a, x, b):
    a, x = wide(a), wide(x)
    sizes = np.abs(a).sum(axis=-2).max(axis=-1)[..., None] * np.abs(x).sum(axis=-2)
    return (np.abs(a @ x - b).sum(axis=-2) <= (4 + len(a.T) / 4) * eps(b.dtype) * sizes).all()


@pytest.fixture
def trusted(here, monkeypatch):
    """On a GPU, ordinary matrices must not need the careful path, which would hide a fault.

    These small stacks also get the kernels that large ones do.
    """
    if here.on_gpu:
        monkeypatch.setattr("multigpu.backend.cuda.fused.launch.MOST_ROLLED", 0)
        monkeypatch.setattr("multigpu.batched.fusing.unravel", None)
    return here


def regular(n, dtype):
    """These need pivoting, and are far from singular."""
    return np.linalg.qr(random((count_for(n), n, n), dtype))[0] * np.linspace(1, 3, n, dtype="f")


@pytest.mark.parametrize("n", ORDERS)
def test_general_systems(trusted, dtype, n):
    a = regular(n, dtype)
    placed = trusted.put(a)
    for k in (1, 37):
        b = random((len(a), n, k), dtype, 1)
        assert is_solved(a, mg.solve(placed, b), b)
    assert is_near(mg.inv(placed), np.linalg.inv(wide(a)), dtype)
    sign, log = np.linalg.slogdet(wide(a))
    for x, expected in zip(mg.slogdet(placed), (sign, log), strict=True):
        np.testing.assert_allclose(mg.to_numpy(x), expected, 0, 8 * n * eps(dtype))
    np.testing.assert_allclose(mg.to_numpy(mg.det(placed)), sign * np.exp(log), 8 * n * eps(dtype))


@pytest.mark.parametrize("n", ORDERS)
def test_triangles_and_hermitian_systems(trusted, dtype, n):
    g = regular(n, dtype)
    a, b = g @ adjoint(g), random((len(g), n, 2), dtype, 1)
    lower, l = trusted.put(lower_only(a)), np.linalg.cholesky(wide(a))
    assert is_near(mg.cholesky(lower), l, dtype)
    assert is_near(mg.cholesky(lower, upper=True), adjoint(l), dtype)
    assert not np.triu(mg.to_numpy(mg.cholesky(lower)), 1).any()
    assert is_solved(a, mg.solve(lower, b, assume_a="pos"), b)
    assert is_solved(np.tril(a), mg.solve_triangular(lower, b, lower=True), b)
    assert is_solved(np.triu(a), mg.solve_triangular(lower, b, lower=True, trans="C"), b)


@pytest.mark.parametrize("n", [11, 32])
def test_the_kernels_of_small_stacks(trusted, monkeypatch, dtype, n):
    if not trusted.on_gpu:
        pytest.skip("only a GPU has two builds of a kernel")
    monkeypatch.setattr("multigpu.backend.cuda.fused.launch.MOST_ROLLED", 256)
    test_general_systems(trusted, dtype, n)
    test_triangles_and_hermitian_systems(trusted, dtype, n)
    test_lu_takes_lapacks_pivots(trusted, dtype, (n, n))


@pytest.mark.parametrize("k", [1, 7, 9])
@pytest.mark.parametrize("n", [19, 27, 33, 96])
def test_larger_triangles(trusted, dtype, n, k):
    a, b = np.tril(regular(n, dtype) / 4) + np.eye(n, dtype=dtype), random((5, n, k), dtype, 1)
    for lower, trans in product((True, False), "NC"):
        given = lower_only(a) if lower else lower_only(a).swapaxes(1, 2).copy()
        whole = a if lower else a.swapaxes(1, 2)
        x = mg.solve_triangular(trusted.put(given), b, lower=lower, trans=trans)
        assert is_solved(adjoint(whole) if trans == "C" else whole, x, b)


@pytest.mark.parametrize("shape", [(32, 32, 32), (33, 35, 37), (50, 34, 66), (64, 44, 36)])
def test_larger_products(trusted, dtype, shape):
    m, k, n = shape
    a, b = random((3, 1, m, k), dtype), random((2, k, n), dtype, 1)
    assert is_near(mg.matmul(trusted.put(a), b), wide(a) @ b, dtype)


@pytest.mark.parametrize("n", [4, 40])
def test_one_entry_that_overflows_is_found(here, dtype, n):
    a = np.tile(np.eye(n, dtype=dtype), (3, 1, 1))
    a[2, n - 1, n - 1] = 2 * np.finfo(dtype).max ** 0.5
    with pytest.raises(np.linalg.LinAlgError, match=r"product \(2,\)"):
        mg.matmul(here.put(a), a)


@pytest.mark.parametrize("n", [5, 35])
def test_indefinite_systems_and_unit_diagonals(trusted, dtype, n):
    g, b = regular(n, dtype), random((n, 2), dtype, 1)
    signed = g * (-1) ** np.arange(n, dtype="f")
    for kind, a in (("her", signed @ adjoint(g)), ("sym", signed @ g.swapaxes(1, 2))):
        assert is_solved(a, mg.solve(trusted.put(lower_only(a)), b, assume_a=kind), b)
    strict = np.where(np.tri(n, k=-1), g / 4, np.nan).astype(dtype)
    x = mg.solve_triangular(trusted.put(strict), b, lower=True, trans="T", unit_diagonal=True)
    assert is_solved((np.tril(g / 4, -1) + np.eye(n)).swapaxes(1, 2), x, b)


@pytest.mark.parametrize("shape", SHAPES)
def test_lu_takes_lapacks_pivots(trusted, dtype, shape):
    a = random((count_for(max(shape)), *shape), dtype)
    a[0, :, 0] = (-1) ** np.arange(shape[0])  # Every candidate ties.
    p, l, u = mg.to_numpy(*mg.lu(trusted.put(a)))
    assert np.array_equal(p, [scipy.linalg.lu(x, p_indices=True)[0] for x in a])
    assert is_near(np.take_along_axis(l, p[:, :, None], 1) @ u, a, dtype)
    assert not np.triu(l, 1).any() and not np.tril(u, -1).any()


@pytest.mark.parametrize(("m", "n"), SHAPES)
def test_products_and_norms(trusted, dtype, m, n):
    a, b = random((count_for(max(m, n)), m, n), dtype), random((n, 5), dtype, 1)
    placed = trusted.put(a)
    assert is_near(mg.matmul(placed, b), wide(a) @ b, dtype, scale=n)
    assert is_near(mg.matmul(placed, adjoint(placed)), wide(a) @ adjoint(a), dtype)
    for order in ("fro", 1, np.inf):
        expected = np.linalg.norm(wide(a), order, axis=(1, 2))
        np.testing.assert_allclose(
            mg.to_numpy(mg.norm(placed, ord=order)), expected, 16 * eps(dtype)
        )


@pytest.mark.parametrize("n", [*ORDERS, 52])
def test_eigh_of_hard_spectra(trusted, dtype, n):
    lists = [*spectra(n, dtype).values(), np.resize([1, -1, 0.5], n)]
    a = np.stack([with_eigenvalues(values, dtype) for values in lists])
    w, v = mg.to_numpy(*mg.eigh(trusted.put(lower_only(a))))
    assert is_orthonormal(v) and is_near(wide(a) @ v, v * w[:, None], dtype, scale=1)
    for values in (w, mg.to_numpy(mg.eigvalsh(trusted.put(lower_only(a))))):
        np.testing.assert_allclose(values, np.linalg.eigvalsh(wide(a)), 0, (8 + n) * eps(dtype))


@pytest.mark.parametrize("shape", SHAPES)
def test_svd_of_hard_spectra(here, dtype, shape):
    k = min(shape)
    a = [with_singular_values(shape, values, dtype) for values in spectra(k, dtype).values()]
    a = np.stack([*a, np.full(shape, 1 / max(shape), dtype), np.eye(*shape, 1, dtype)])
    u, s, vh = mg.to_numpy(*mg.svd(here.put(a)))
    assert is_orthonormal(u) and is_orthonormal(adjoint(vh))
    assert is_near(u * s[:, None] @ wide(vh), a, dtype, scale=1)
    for values in (s, mg.to_numpy(mg.svdvals(here.put(a)))):
        np.testing.assert_allclose(
            values, np.linalg.svdvals(wide(a)), 0, (8 + max(shape)) * eps(dtype)
        )


@pytest.mark.parametrize("n", [3, 8, 32])
def test_graded_matrices_keep_their_small_values(trusted, dtype, n):
    """The product of the values is the determinant, which any one of them would spoil."""
    if not trusted.on_gpu:
        pytest.skip("Jacobi's method promises this, and LAPACK's does not")
    g, grades = regular(n, dtype)[:3], 2.0 ** np.linspace(0, np.log2(eps(dtype)), n).round()
    log = np.linalg.slogdet(wide(g))[1] + np.log(grades).sum()
    rows = (grades[:, None] * g).astype(dtype)
    w, s = mg.to_numpy(
        mg.eigvalsh(trusted.put(rows @ adjoint(rows))), mg.svdvals(trusted.put(rows))
    )
    np.testing.assert_allclose(np.log(wide(w)).sum(axis=1), 2 * log, 0, 100 * n * eps(dtype))
    np.testing.assert_allclose(np.log(wide(s)).sum(axis=1), log, 0, 100 * n * eps(dtype))


@pytest.mark.parametrize("shape", SHAPES[1::2])
def test_least_squares_at_mixed_ranks(here, dtype, shape):
    k = min(shape)
    ranks = [k, k // 2, 0, k]
    a = np.stack(
        [
            with_singular_values(shape, np.linspace(2, 1, k) * (np.arange(k) < r), dtype)
            for r in ranks
        ]
    )
    b, rtol = random((len(a), shape[0], 3), dtype), 1e-4
    inverse = np.linalg.pinv(wide(a), rtol=rtol)
    x, residuals, rank, s = mg.to_numpy(*mg.lstsq(here.put(a), b, rcond=rtol))
    assert rank.tolist() == ranks and x.dtype == dtype
    assert is_near(x, inverse @ b, dtype, scale=max(shape))
    assert is_near(mg.pinv(here.put(a), rtol=rtol), inverse, dtype)
    assert is_near(s, np.linalg.svdvals(wide(a)), dtype)
    assert is_near(residuals, (abs(a @ inverse @ b - b) ** 2).sum(axis=1), dtype)


@pytest.mark.parametrize("n", [4, 33])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.swapaxes(-2, -1),
        lambda x: x[:, :, 1:, ::-1],
        lambda x: x[::2, 1:, ::2],
        lambda x: x[:, :1],
        lambda x: x.reshape(-1)[1 : 1 + 5 * x[0, 0, 0].size].reshape(5, *x.shape[-2:]),
    ],
)
def test_any_strides(here, n, view):
    a = random((3, 3, 5, n, n)) + n * np.eye(n)
    placed, a = view(here.put(a)), view(a)
    b = random((2, *[1] * (a.ndim - 2), n, 2))
    assert is_solved(a, mg.solve(placed, b), b)
    assert is_near(mg.matmul(placed, placed), a @ a, float)


def test_more_right_hand_sides_than_a_team_takes(trusted):
    a, b = regular(4, float)[:2], random((2, 4, 2500))
    assert is_solved(a, mg.solve(trusted.put(a), b), b)
    assert is_near(mg.lstsq(trusted.put(a), b)[0], np.linalg.solve(a, b), float)


def test_one_matrix_for_a_stack_of_fits(place):
    a, b = random((40, 3)), random((4, 2, 40, 1))
    x, residuals, rank, s = mg.to_numpy(*mg.lstsq(a, place.put(b)))
    assert is_near(x, np.linalg.pinv(a) @ b, float) and (rank == np.full((4, 2), 3)).all()
    assert is_near(residuals, ((a @ x - b) ** 2).sum(axis=2), float)
    assert is_near(s, np.tile(np.linalg.svdvals(a), (4, 2, 1)), float)


@pytest.mark.parametrize("n", [4, 12, 33])
def test_a_matrix_that_is_singular_to_working_precision_is_noticed(here, dtype, n):
    a = regular(n, dtype)[:3]
    a[1, :, 2] *= eps(dtype) / 30
    for call in (mg.inv, lambda x: mg.solve(x, np.ones(n, dtype))):
        with pytest.warns(mg.IllConditionedWarning, match=r"matrix \(1,\)"):
            call(here.put(a))


@pytest.mark.parametrize("n", [4, 12, 33, 60])
def test_nan_anywhere_is_found(here, n):
    functions = mg.lu, mg.inv, mg.det, mg.cholesky, mg.eigh, mg.svd, mg.pinv, mg.norm
    for i, j, value in (
        (0, 0, np.inf),
        (n - 1, 0, np.nan),
        (n - 1, n - 1, -np.inf),
        (2, 1, np.inf),
    ):
        a = np.tile(np.eye(n), (2, 2, 1, 1))
        a[1, 0, i, j] = value
        for function in functions:
            with pytest.raises(ValueError, match=rf"matrix \(1, 0\), at row {i}, column {j}"):
                function(here.put(a))
        for function in (mg.solve, mg.matmul, mg.lstsq, partial(mg.solve_triangular, lower=True)):
            for pair in ((a, a[0]), (a[0], a)):
                with pytest.raises(ValueError, match=r"NaN or infinity in matrix \(1, 0\)"):
                    function(*map(here.put, pair))


def test_only_the_doubted_matrices_take_the_careful_path(monkeypatch):
    class Kernels:
        def solve(self, batch, kind, a, b):
            return Fused([np.full((*batch, 2, 1), 7.0)], np.array([1, 5]))

    monkeypatch.setattr(CPU, "fused", Kernels())
    a, expected = np.tile(2 * np.eye(2), (2, 3, 1, 1)), np.full((2, 3, 2), 7.0)
    a[0, 0], expected[0, 1], expected[1, 2] = 0, 0.5, 0.5
    assert np.array_equal(mg.solve(a, np.ones(2)), expected)
    a[1, 2, 1, 1] = 1e-20
    with pytest.warns(mg.IllConditionedWarning, match=r"matrix \(1, 2\)"):
        mg.solve(a, np.ones(2))
    a[1, 2, 1, 1] = 0
    with pytest.raises(mg.SingularMatrixError, match=r"\(1, 2\)"):
        mg.solve(a, np.ones(2))
