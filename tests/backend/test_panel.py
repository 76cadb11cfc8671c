"""The GPU's LU of one panel, against LAPACK's."""

import numpy as np
import pytest
import scipy.linalg

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.cuda import programs
from multigpu.backend.select import cuda_backend
from tests.support import eps, random, wide

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", programs.DTYPES, ids=str)]


def factored(a):
    """Return the factors and the pivots. The panel lies inside a larger matrix, which must stay."""
    backend = cuda_backend()
    frame = backend.asarray(np.asfortranarray(np.pad(a, (3, 2), constant_values=7)))
    pivots = backend.getrf(frame[3:-2, 3:-2])
    frame = frame.get()
    factors, frame[3:-2, 3:-2] = frame[3:-2, 3:-2].copy(), 7
    assert (frame == 7).all()
    return factors, pivots


def check(a, factors, pivots, unit=1):
    n, a, factors = a.shape[1], wide(a), wide(factors)
    l, u = np.tril(factors, -1) + np.eye(*a.shape), np.triu(factors[:n]) * unit
    assert np.abs(l).max() <= (1 if a.dtype.kind == "f" else 2**0.5 * (1 + 1e-6))
    return np.abs(l @ u - a[row_order(pivots, len(a))] * unit).max() / np.abs(u).max()


@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 1), (33, 33), (700, 97), (769, 769), (1300, 1300), (9001, 300)]
)
def test_the_factors_are_lapacks(dtype, shape):
    a = random(shape, dtype)
    factors, pivots = factored(a)
    assert check(a, factors, pivots) < (4 + shape[1] ** 0.5) * eps(dtype)
    if eps(dtype) < 1e-10:  # In single precision, rounding decides between close candidates.
        np.testing.assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])


@pytest.mark.parametrize("rows", [80_000, 140_000, 290_000, 520_000, 900_000])
def test_every_height_has_its_kernel(dtype, rows):
    a = random((rows, 37), dtype)
    assert check(a, *factored(a)) < 10 * eps(dtype)


def test_ties_go_to_the_first_row_and_zero_columns_are_passed_over(dtype):
    a = np.zeros((5000, 70), dtype)
    for j in set(range(70)) - {3, 40}:
        a[np.random.default_rng(j).choice(50, 9) * 100 + j, j] = (-1) ** j
    expected, swaps, _ = scipy.linalg.get_lapack_funcs("getrf", (a,))(a)
    factors, pivots = factored(a)
    np.testing.assert_array_equal(pivots, swaps)
    np.testing.assert_array_equal(factors, expected)


@pytest.mark.parametrize("end", ["small", "large"])
def test_entries_at_either_end_of_the_range(dtype, end):
    info = np.finfo(dtype)
    unit = 2.0 ** (-info.minexp - 1 if end == "small" else 7 - info.maxexp)
    a = (wide(random((2000, 70), dtype)) / unit).astype(dtype)
    assert check(a, *factored(a), unit) < 20 * eps(dtype)


def test_an_overflow_is_refused(dtype):
    a = np.zeros((3000, 40), dtype)
    a[[10, 2900], 0], a[[10, 2900], 39] = 1, np.array([0.9, -0.9]) * np.finfo(dtype).max
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        factored(a)
