import math

import mpmath
import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.support import eps, precise_expm, random, relative_error


def expm(place, a, chunks="auto"):
    return mg.to_numpy(mg.expm(place.put(np.asarray(a), chunks)))


def embedded(a, n):
    """`a` in the corner of an n x n matrix of zeros, so that each kernel meets it."""
    a = np.asarray(a)
    return np.pad(a, (0, max(0, n - len(a))))


SIZES = [0, 7, 12, 29, 50, 70]


@pytest.mark.parametrize("n", [*range(1, 10), 15, 16, 17, 24, 25, 32, 33, 41, 50, 64, 65, 100])
def test_every_size_with_its_own_scaling_for_each_matrix(here, dtype, n):
    norms = np.geomspace(1e-6, 8, 67 if n < 10 else 9 if n < 40 else 3)
    a = (random((len(norms), n, n), dtype) * norms[:, None, None] / math.sqrt(n)).astype(dtype)
    result = expm(here, a)
    assert result.dtype == dtype
    assert relative_error(result, precise_expm(a)) < 50 * eps(dtype)


@pytest.mark.parametrize("n", SIZES)
def test_a_stiff_matrix(place, n):
    result = expm(place, embedded([[-247.044225955, 0], [6283.1853, -6283.1853]], n))[:2, :2]
    np.testing.assert_allclose(
        result[:, 0], [5.129273793069993e-108, 5.339202199045946e-108], 1e-10
    )
    np.testing.assert_allclose(result[:, 1], 0, atol=1e-118)


def test_a_nilpotent_matrix_gives_pascals_triangle(place):
    result = expm(place, np.diag(np.arange(1, 9), -1))
    np.testing.assert_allclose(result, scipy.linalg.pascal(9, "lower"), 1e-14)


def test_complex_matrices(place):
    result = expm(
        place, [1j * np.array([[1, 2], [-1, 3]]), 1j * np.pi * np.array([[0, 1], [1, 0]])]
    )
    assert result[0, 0, 0] == pytest.approx(0.426459296667258 + 1.892175509663334j, rel=1e-14)
    np.testing.assert_allclose(result[1], -np.eye(2), rtol=0, atol=1e-14)


@pytest.mark.parametrize("n", SIZES)
def test_a_large_norm_does_not_over_scale(place, n):
    result = expm(place, embedded([[1, 1e17], [0, -1]], n))[:2, :2]
    np.testing.assert_allclose(result, [[math.e, 1e17 * math.sinh(1)], [0, 1 / math.e]], 1e-13)


BADLY_SCALED = np.zeros((4, 4))
BADLY_SCALED[0] = -6.00094776e-2, -1.37334693e9, -1.16936523e19, 1.001001e-12
BADLY_SCALED[1, 0] = BADLY_SCALED[2, 1] = 1.001001e-12


@pytest.mark.parametrize("n", SIZES)
def test_a_badly_scaled_matrix(place, n):
    for dtype, tolerance in (("f8", 1e-13), ("f4", 1e-5)):
        result = expm(place, embedded(BADLY_SCALED, n).astype(dtype))
        np.testing.assert_allclose(
            result[0, [0, 2]], [0.9410933177997882, -1.134709599821509e19], tolerance
        )


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(("dtype", "rate"), [("f8", 1e12), ("f8", 1e300), ("f4", 1e30)])
def test_slow_modes_survive_beside_fast_ones(here, n, dtype, rate):
    a = np.array([[-rate, rate, 0], [0, -1, 1], [0, 2, -2]], dtype)
    result = expm(here, embedded(a, n))[:3, :3]
    with mpmath.workdps(400):
        exact = np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float)
    np.testing.assert_allclose(result, exact, 100 * eps(dtype))


@pytest.mark.parametrize("n", [2, *SIZES[1:]])
def test_nan_and_infinity_stay_in_their_own_matrices(place, n):
    a = random((6, n, n)) / n
    expected = precise_expm(a)
    a[1, 0, 1], a[4, -1, -1] = np.inf, np.nan
    result = expm(place, a)
    assert np.isnan(result[[1, 4]]).all()
    assert relative_error(result[[0, 2, 3, 5]], expected[[0, 2, 3, 5]]) < 1e-14


@pytest.mark.parametrize("chunks", [(1, 2, 2, 3), (2, 3, 5, 1), (1, 1, 5, 5)])
def test_chunks_may_cut_the_matrices(lazy, chunks):
    a = random((2, 3, 5, 5))
    assert relative_error(expm(lazy, a, chunks), precise_expm(a)) < 1e-14


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (0, 0), (2, 0, 1, 1)])
def test_empty_stacks(place, shape):
    assert expm(place, np.empty(shape)).shape == shape


def test_strided_and_integer_input_is_left_alone(here):
    a = np.arange(-36, 36).reshape(3, 4, 6) % 3
    placed = here.put(a)
    result = mg.expm(placed[::-1, :3, ::2].swapaxes(1, 2))
    assert result.dtype == np.float64
    assert relative_error(result, precise_expm(a[::-1, :3, ::2].swapaxes(1, 2) * 1.0)) < 1e-14
    assert np.array_equal(mg.to_numpy(placed), a)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (4, 3, 2)])
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(ValueError, match=rf"not \({', '.join(map(str, shape))}"):
        mg.expm(np.ones(shape))
