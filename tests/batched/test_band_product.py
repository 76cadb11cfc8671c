import numpy as np
import pytest

import multigpu as mg
from tests.support import eps, random


def by_rolling(dl, d, du, x, axis, periodic):
    before, after = (np.roll(x, side, axis).swapaxes(0, axis) for side in (1, -1))
    if not periodic:
        before[0] = after[-1] = 0
    return dl * before.swapaxes(0, axis) + d * x + du * after.swapaxes(0, axis)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 300), (9, 20, 3), (2, 3, 2, 2, 3, 2)])
def test_each_axis(here, dtype, shape, periodic):
    dl, d, du, x = random((4, *shape), dtype)
    d = d[tuple(slice(1 if i % 2 else None) for i in range(d.ndim))]
    for axis in range(len(shape)):
        y = mg.matmul_tridiagonal(dl, d, du, here.put(x), axis=axis, periodic=periodic)
        assert y.dtype == dtype
        expected = by_rolling(dl, d, du, x, axis, periodic)
        np.testing.assert_allclose(mg.to_numpy(y), expected, 0, 32 * eps(dtype))


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("chunks", [((1, 4, 0, 3, 1), 2), (-1, 1), (5, -1)])
def test_chunks_may_cut_the_rows(lazy, chunks, periodic):
    dl, du, x = random((3, 9, 4))
    given = (dl, du) if periodic else (dl[1:], du[:-1])
    y = mg.matmul_tridiagonal(given[0], 3, given[1], lazy.put(x, chunks), axis=0, periodic=periodic)
    np.testing.assert_allclose(mg.to_numpy(y), by_rolling(dl, 3, du, x, 0, periodic), 0, 1e-14)


def test_entries_that_point_outside_are_ignored(place):
    y = mg.matmul_tridiagonal([np.nan, 1, 1, 1], 2, [3, 3, 3, np.inf], place.put([1, 2, 3, 4], 2))
    assert mg.to_numpy(y).tolist() == [8, 14, 20, 11]


def test_the_error_names_x():
    with pytest.raises(ValueError, match=r"d does not fit .* x \(3,\)"):
        mg.matmul_tridiagonal(1, [1, 2], 1, [1, 2, 3])


def test_a_coefficient_that_changes_at_every_call(here):
    """A GPU keeps a table of the constants that it has been sent, which this fills twice."""
    x = here.put(np.ones(2))
    products = [mg.matmul_tridiagonal(0, k, 0, x) for k in range(2100)]
    assert np.array_equal(mg.to_numpy(here.xp.stack(products))[:, 0], np.arange(2100))
