"""Every routine on every kind of grid, with ragged edges and ranks that own nothing."""

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.conftest import on_threads
from tests.support import (
    adjoint,
    backward_error,
    definite,
    eps,
    is_near,
    is_orthonormal,
    lower_only,
    random,
    transposed,
    wide,
)

# With 3 blocks, some ranks of the larger grids own nothing. The last block is ragged.
SIZES = [(37, 8), (11, 4)]


def put(x):
    return mg.asarray(x, chunks=(13, 10)[: x.ndim])


def test_cholesky(grid, dtype):
    for n, block in SIZES:
        a, b = definite(n, dtype), random((n, 2 * block + 1), dtype)
        with mg.Cholesky(put(lower_only(a)), block=block) as f:
            assert f.grid == grid
            assert is_near(f.L, np.linalg.cholesky(wide(a)), dtype)
            for sides in (b, b[:, 0]):
                assert backward_error(a, f.solve(put(sides)), sides) < n * eps(dtype)
    assert is_near(mg.cholesky(put(a), upper=True), adjoint(np.linalg.cholesky(wide(a))), dtype)


def test_lu_pivots_across_ranks(grid, dtype):
    for n, block in SIZES:
        a, b = random((n, n), dtype), random((n, 2 * block + 1), dtype, seed=1)
        a[:block, :block] *= 1e-9
        with mg.LU(put(a), block=block) as f:
            assert np.array_equal(f.perm, np.argsort(scipy.linalg.lu(a, p_indices=True)[0]))
            assert is_near(wide(f.L) @ wide(f.U), a[f.perm], dtype)
            for trans, sides in (("N", b), ("T", b[:, 0]), ("C", b)):
                x = f.solve(put(sides), trans=trans)
                assert backward_error(transposed(a, trans), x, sides) < n * eps(dtype)
    with mg.LU(put(a), block=block) as f:
        assert backward_error(a, f.inv(), np.eye(n)) < n * eps(dtype)
        assert 0.99 <= f.rcond() * np.linalg.cond(wide(a), 1) <= 3
        np.testing.assert_allclose(f.slogdet(), np.linalg.slogdet(wide(a)), 1e4 * eps(dtype))


def test_lu_breaks_ties_as_lapack_does(grid):
    a = np.sign(random((24, 24))) * (random((24, 24), seed=1) > 0.8) + np.eye(24)[::-1]
    a[:, 4:] += random((24, 20), seed=2)
    assert np.array_equal(mg.lu(put(a), block=4)[0], scipy.linalg.lu(a, p_indices=True)[0])


@pytest.mark.parametrize("shape", [(29, 13), (13, 29)])
def test_oblong_lu_and_qr(grid, dtype, shape):
    a, c = random(shape, dtype), random((shape[0], 9), dtype, seed=1)
    p, l, u = mg.lu(put(a), block=4)
    assert is_near(wide(l)[p] @ wide(u), a, dtype)
    with mg.QR(put(a), block=4) as f:
        q = wide(f.Q)
        assert is_orthonormal(q.astype(dtype)) and is_near(q @ wide(f.R), a, dtype)
        assert is_near(f.apply_q(put(c), trans="C"), adjoint(q) @ c, dtype)


def test_ldl(grid, dtype):
    n, g = 27, random((27, 27), dtype)
    a, b = g + adjoint(g) + np.diag(np.resize([30, -30], n)).astype(dtype), random((n, 2), dtype)
    with mg.LDL(put(lower_only(a)), block=4) as f:
        assert backward_error(a, f.solve(b), b) < n * eps(dtype)
        assert f.inertia == (14, 13, 0)
        assert f._summary and f._lu is None, "the factor of the grid must have done that itself"


def test_triangular_solves(grid, dtype):
    a, b = definite(19, dtype), random((19, 9), dtype)
    for lower, trans, sides in ((True, "N", b), (True, "C", b[:, :2]), (False, "T", b)):
        x = mg.solve_triangular(put(a), put(sides), lower=lower, trans=trans, block=4)
        triangle = transposed(np.tril(a) if lower else np.triu(a), trans)
        assert backward_error(triangle, x, sides) < 19 * eps(dtype)


def test_products(grid, dtype):
    for m, k, n in ((37, 29, 21), (5, 6, 7), (90, 5, 3), (3, 5, 90), (2, 200, 2), (80, 80, 1)):
        a, b = random((m, k), dtype), random((k, n), dtype, seed=1)
        assert is_near(mg.matmul(put(a), put(b), block=8), wide(a) @ wide(b), dtype)


@pytest.mark.parametrize("kind", ["gen", "pos"])
def test_mixed_precision_refines(grid, kind, caplog):
    a, b = definite(29, complex), random((29, 2), complex)
    with caplog.at_level("INFO", "multigpu"):
        x = mg.solve(put(a), put(b), assume_a=kind, precision="mixed", block=8)
    assert backward_error(a, x, b) < 29 * eps(float)
    assert "refinement failed" not in caplog.text


def test_spectra_and_least_squares(grid):
    """These are made of the routines above, so one dtype for each is enough."""
    a, hermitian = random((14, 9), np.complex64), definite(10) - 2 * np.eye(10)
    w, v = map(wide, mg.eigh(put(hermitian), block=4))
    assert is_orthonormal(v) and is_near(v * w @ v.T, hermitian, float)
    x, _, rank, s = mg.lstsq(put(a), a[:, 0], block=4)
    assert rank == 9 and is_near(x, np.eye(9)[0], a.dtype)
    assert is_near(s, np.linalg.svdvals(wide(a)), a.dtype)
    assert is_near(mg.expm(put(hermitian), block=4), scipy.linalg.expm(hermitian), float)


def test_a_tall_matrix(grid):
    a = random((150, 3), complex)
    q, r = mg.qr(mg.asarray(a, chunks=(20, 3)))
    assert is_orthonormal(q) and is_near(wide(q) @ wide(r), a, float)


@pytest.mark.parametrize("kind", [mg.Cholesky, mg.LU, mg.QR, mg.LDL])
def test_factors_are_saved_and_loaded(grid, kind, tmp_path):
    a, b = definite(13), random(13)
    mg.save(tmp_path / "f.zarr", kind(put(a), block=4))
    with mg.load(tmp_path / "f.zarr", block=3) as f:
        assert f.grid == grid
        assert backward_error(a, f.solve(b), b) < 13 * eps(float)


def test_every_rank_raises_with_the_global_position(grid):
    a = definite(23)
    a[17, 17] = -1
    with pytest.raises(mg.NotPositiveDefiniteError, match="row 17"):
        mg.Cholesky(put(a), block=4)
    a[:, 9] = 0
    with pytest.raises(mg.SingularMatrixError, match="pivot 9"):
        mg.solve(put(a), np.ones(23), block=4)
    a[21, 6] = a[14, 13] = np.nan
    with pytest.raises(ValueError, match="a holds nan at row 21, column 6"):
        mg.LU(put(a), block=4)
    with pytest.warns(mg.IllConditionedWarning):
        mg.solve(put(np.diag(np.geomspace(1e9, 1e-9, 13))), np.ones(13), block=4)


def test_a_grid_spreads_the_smallest_matrix(grid):
    for n in (0, 1, 2 * max(grid)):
        a = definite(n)
        with mg.LU(mg.asarray(a)) as f:
            assert f.grid == grid
            assert is_near(f.solve(a), np.eye(n), float)


def test_a_small_solution_is_one_chunk_however_the_operands_are_cut():
    a, b = random((40, 40)), random(40)
    with on_threads((1, 3)), mg.LU(mg.asarray(a, chunks=(40, 4)), block=4) as f:
        assert f.solve(b).chunks == f.solve(mg.asarray(b, chunks=10)).chunks == ((40,),)


def test_a_square_grid_receives_a_quarter_of_the_matrix():
    n, a = 512, definite(512)
    busiest = {}
    for grid in ((4, 4), (1, 16)):
        with on_threads(grid) as ranks:
            mg.Cholesky(mg.asarray(a, chunks=(n, 16)), block=16)
            busiest[grid] = max(ranks.received) / a.nbytes
    assert busiest[4, 4] <= 0.27 and busiest[1, 16] > 0.44
