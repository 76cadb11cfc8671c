import numpy as np
import pytest

import multigpu as mg
from tests.support import backward_error, definite, eps, random, relative_error, wide


@pytest.mark.parametrize("block", [None, 32])
def test_factor_and_solve(place, dtype, block):
    a, b = definite(157, dtype), random((157, 3), dtype)
    with mg.Cholesky(place.put(a), block=block) as f:
        l, x, vector, logdet = f.L, f.solve(place.put(b)), f.solve(b[:, 0]), f.logdet()
    assert l.dtype == x.dtype == f.dtype == dtype
    assert relative_error(l, np.linalg.cholesky(wide(a))) < 20 * eps(dtype)
    assert not np.triu(mg.to_numpy(l), 1).any()
    assert backward_error(a, x, b) < 20 * eps(dtype)
    assert vector.shape == (157,)
    assert backward_error(a, vector, b[:, 0]) < 20 * eps(dtype)
    assert logdet == pytest.approx(np.linalg.slogdet(wide(a))[1], rel=20 * eps(dtype))


def test_the_conjugate_is_not_forgotten(place):
    a = [[4, 2j, 0, 2], [-2j, 5, 2j, -1j], [0, -2j, 5, 2j], [2, 1j, -2j, 6]]
    l = 2 * np.eye(4) - 1j * np.eye(4, k=-1) + np.eye(4, k=-3)
    np.testing.assert_allclose(mg.to_numpy(mg.cholesky(place.put(a), block=2)), l, atol=1e-15)
    upper = mg.cholesky(place.put(a), upper=True, block=2)
    np.testing.assert_allclose(mg.to_numpy(upper), l.conj().T, atol=1e-15)


@pytest.mark.parametrize("block", [None, 16])
def test_only_the_lower_triangle_and_the_real_diagonal_count(place, block):
    a = definite(50, complex)
    littered = np.where(np.tri(50), a, np.nan) + 3j * np.eye(50)
    l = mg.cholesky(place.put(littered, chunks=(17, 23)), block=block)
    assert relative_error(l, np.linalg.cholesky(a)) < 20 * eps(complex)


@pytest.mark.parametrize(("row", "block"), [(0, 16), (37, 16), (49, 16), (37, None)])
def test_an_indefinite_matrix_names_its_global_pivot(place, row, block):
    a = definite(50)
    a[row, row] = -1
    with pytest.raises(mg.NotPositiveDefiniteError, match=f"row {row} ") as caught:
        mg.Cholesky(place.put(a), block=block)
    assert (caught.value.index, caught.value.batch_index) == (row, ())
    assert mg.to_numpy(mg.cholesky(place.put([[4.0]]))) == 2


@pytest.mark.parametrize("block", [None, 1, 2])
def test_overflow_does_not_pass_for_definite(here, block):
    a = np.array([[1e-300, 0, 0], [0, 1, 0], [1e300, 0, 1]])
    with pytest.raises(mg.NotPositiveDefiniteError):
        mg.Cholesky(here.put(a), block=block)


def test_a_semidefinite_matrix_is_refused(place):
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.cholesky(place.put(np.ones((3, 3))), block=1)
    assert caught.value.index == 1
