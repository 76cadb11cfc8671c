import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.support import backward_error, definite, eps, is_near, random, transposed, wide


@pytest.mark.parametrize("block", [None, 16])
def test_inverses(place, dtype, block):
    a = definite(45, dtype)
    general = a[::-1] + np.triu(a, 5)
    assert is_near(mg.inv(place.put(general), block=block), np.linalg.inv(wide(general)), dtype)
    assert is_near(mg.Cholesky(place.put(a), block=block).inv(), np.linalg.inv(wide(a)), dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "block"),
    [((21, 12), float, 8), ((12, 21), complex, 8), ((9, 9), np.float32, None)],
)
def test_pseudo_inverse_norms_and_determinant_of_one_matrix(place, shape, dtype, block):
    a = random(shape, dtype)
    assert is_near(mg.pinv(place.put(a), block=block), np.linalg.pinv(wide(a)), dtype)
    for order in ("fro", 1, 2, np.inf):
        found = mg.norm(place.put(a), ord=order, block=block)
        assert found.dtype == a.real.dtype
        assert found == pytest.approx(np.linalg.norm(wide(a), order), rel=32 * eps(dtype))
    square = a[:9, :9] + 3 * np.eye(9, dtype=dtype)
    found = mg.det(place.put(square), block=block)
    assert found == pytest.approx(np.linalg.det(wide(square)), rel=200 * eps(dtype))


@pytest.mark.parametrize("trans", ["N", "C"])
def test_more_right_hand_sides_than_rows(place, trans):
    a, b = random((45, 45)), random((45, 70), complex, seed=1)
    x = mg.LU(place.put(a), block=16).solve(place.put(b, (20, 30)), trans=trans)
    assert backward_error(transposed(a, trans), x, b) < 45 * eps(float)


def test_singular_matrices(place):
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.inv(place.put(np.diag(np.arange(20.0) - 13)), block=8)
    assert caught.value.index == 13
    with pytest.warns(mg.IllConditionedWarning):
        mg.inv(place.put(scipy.linalg.hilbert(14)), block=8)
    with pytest.warns(mg.IllConditionedWarning, match=r"matrix \(1,\)"):
        mg.inv(place.put(np.stack([np.eye(14), scipy.linalg.hilbert(14)])))
    assert mg.slogdet(place.put(np.ones((5, 5))), block=2) == (0, -np.inf)
    assert mg.LU(place.put(np.ones((5, 5))), block=2).rcond() == 0


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (3, 4, 7, 7), (2, 33, 33), (0, 3, 3), (2, 0, 0)])
def test_stacks_and_small_sizes_equal_numpy(place, shape):
    a = random(shape, complex)
    assert np.allclose(mg.to_numpy(mg.inv(place.put(a))), np.linalg.inv(a), rtol=0, atol=1e-11)
    for ours, theirs in zip(mg.slogdet(place.put(a)), np.linalg.slogdet(a), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.allclose(mg.to_numpy(ours), theirs, rtol=0, atol=1e-12)


def test_a_singular_matrix_in_a_stack_has_no_determinant(place):
    sign, log = map(
        mg.to_numpy, mg.slogdet(place.put(np.array([np.ones((2, 2)), [[0, 1], [1, 0]]])))
    )
    assert (list(sign), list(log)) == ([0, -1], [-np.inf, 0])


@pytest.mark.parametrize("n", [1, 2, 40])
def test_the_condition_estimate_is_close_and_never_too_small(place, n):
    for dtype, scale in ((np.float32, 1e-15), (np.complex128, 1e200)):
        a = (random((n, n), dtype) * np.geomspace(1, 100, n)[:, None]).astype(dtype)
        exact = 1 / np.linalg.cond(wide(a), 1).real
        assert 0.99 * exact <= mg.LU(place.put(a * scale), block=16).rcond() <= 3 * exact


def test_only_square_matrices_have_them():
    for use in (mg.LU.inv, mg.LU.rcond):
        with pytest.raises(ValueError, match=r"square matrix, not shape \(3, 2\)"):
            use(mg.LU(np.ones((3, 2))))
