"""The reductions that stand in for those which CuPy is slow to compile."""

import numpy as np
import pytest

from multigpu.backend import reducing
from multigpu.backend.select import to_host


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def put(request):
    return pytest.importorskip(request.param).asarray


@pytest.mark.parametrize("shape", [(1,), (3, 5), (reducing.TINY + 1,), (300, 200)])
def test_whole_masks(put, shape):
    mask = np.zeros(shape, bool)
    assert not reducing.any_true(put(mask))
    assert reducing.all_true(put(~mask))
    assert reducing.first_true(put(mask)) is None
    mask.flat[[mask.size // 3, -1]] = True
    for view in (np.asarray, np.transpose):
        there = put(view(mask))
        assert reducing.any_true(there)
        assert not reducing.all_true(~there)
        assert reducing.first_true(there) == view(mask).argmax()


def test_empty_arrays(put):
    mask = put(np.zeros((3, 0), bool))
    assert not reducing.any_true(mask)
    assert reducing.all_true(mask)
    assert reducing.first_true(mask) is None
    assert reducing.all_finite(put(np.zeros((3, 0))))
    assert to_host(reducing.along("all", mask, 1)).tolist() == [True] * 3
    assert reducing.along("any", put(np.zeros((0, 200), bool)), 1).shape == (0,)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_sum_that_overflows_is_not_taken_for_infinity(put, dtype, bad):
    x = np.full((40, 30, 50), np.finfo(dtype).max, dtype)
    assert reducing.all_finite(put(x).swapaxes(1, 2))
    x[...], x[7, 8, 9] = 1, bad
    assert not reducing.all_finite(put(x).swapaxes(1, 2))
    assert not reducing.all_finite(put(x)[:, ::2])
    assert reducing.all_finite(put(x)[:, 1::2])


@pytest.mark.parametrize("shape", [(5,), (200,), (200, 1), (1, 200), (3, 130, 2)])
@pytest.mark.parametrize("reduction", ["any", "all", "sum", "min", "argmax"])
def test_along_each_axis(put, shape, reduction):
    mask = np.random.default_rng(0).random(shape) < (0.995 if reduction == "all" else 0.005)
    for axis in range(-1, len(shape)):
        found = to_host(reducing.along(reduction, put(mask), axis))
        np.testing.assert_array_equal(found, getattr(mask, reduction)(axis=axis), strict=True)


@pytest.mark.parametrize("shape", [(7,), (1, 3, 4), (2, 1, 5)])
def test_unravel(put, shape):
    flat = np.arange(np.prod(shape))
    found = [to_host(x) for x in reducing.unravel(put(flat), shape)]
    assert np.array_equal(found, np.unravel_index(flat, shape))
