import numpy as np
import pytest

import multigpu as mg
from tests.support import backward_error, eps, random


def dense_of_band(lower, upper, ab):
    i, j = np.indices((ab.shape[-1],) * 2)
    inside = (i - j <= lower) & (j - i <= upper)
    return np.where(inside, ab[..., np.clip(upper + i - j, 0, lower + upper), j], 0)


def band(lower, upper, n, dtype, batch=(5,)):
    """The unused corners hold NaN. A lopsided random band is hopeless without a heavy diagonal."""
    ab = random((*batch, lower + upper + 1, n), dtype)
    ab[..., upper, :] += 3 * abs(lower - upper)
    rows = np.arange(n) + np.arange(-upper, lower + 1)[:, None]
    ab[..., (rows < 0) | (rows >= n)] = np.nan
    return ab


def dense_of_blocks(dl, d, du):
    *batch, n, m, _ = d.shape
    a = np.zeros((*batch, n, m, n, m), d.dtype)
    for t in range(n):
        for side, part in enumerate((dl, d, du), start=-1):
            if 0 <= t + side < n:
                a[..., t, :, t + side, :] = part[..., t, :, :]
    return a.reshape(*batch, n * m, n * m)


@pytest.mark.parametrize(
    ("lower", "upper", "n", "k"),
    [
        (0, 0, 4, 1),
        (1, 1, 1, 2),
        (1, 2, 9, 3),
        (2, 0, 3, 1),
        (3, 3, 31, 1),
        (4, 2, 20, 6),
        (7, 9, 5, 1),
        (0, 5, 12, 20),
        (18, 17, 45, 2),
    ],
)
def test_bands_of_any_width(here, dtype, lower, upper, n, k):
    ab, b = band(lower, upper, n, dtype), random((5, n, k), dtype, 1)
    x = mg.to_numpy(mg.solve_banded((lower, upper), here.put(ab), b))
    assert x.dtype == dtype
    assert max(map(backward_error, dense_of_band(lower, upper, ab), x, b)) < 8 * eps(dtype)


@pytest.mark.parametrize(("n", "m"), [(1, 3), (2, 1), (6, 2), (10, 4), (4, 5), (4, 17)])
def test_pivots_cross_the_blocks(here, dtype, n, m):
    dl, d, du = random((3, 9, n, m, m), dtype)
    d[:, : n - 1], b = 0, random((9, n, m), dtype, 1)
    a, dl[:, 0], du[:, -1] = dense_of_blocks(dl, d, du), np.nan, np.nan
    for outer in ((dl, du), (dl[:, 1:], du[:, :-1])):
        x = mg.to_numpy(mg.solve_block_tridiagonal(outer[0], here.put(d), outer[1], b))
        assert x.shape == b.shape and x.dtype == dtype
        assert max(map(backward_error, a, x.reshape(9, -1), b.reshape(9, -1))) < 8 * eps(dtype)


def test_operands_broadcast_and_chunks_are_joined(place):
    ab, b = band(3, 3, 8, float, (4, 1)), random((3, 8, 2), complex)
    x = mg.solve_banded((3, 3), place.put(ab, 3), b)
    assert type(x) is type(place.put(b))
    a = dense_of_band(3, 3, ab)
    np.testing.assert_allclose(mg.to_numpy(x), np.linalg.solve(a, b), 1e-9)
    x = mg.solve_banded((3, 3), ab, place.put(b[0, :, 0], 3))
    np.testing.assert_allclose(mg.to_numpy(x), np.linalg.solve(a, b[0, :, 0]), 1e-9)

    d, b, eye = random((2, 1, 5, 2, 2)) + 4 * np.eye(2), random((3, 5, 2)), np.eye(2)
    a = dense_of_blocks(np.broadcast_to(eye, d.shape), d, np.broadcast_to(-eye, d.shape))
    x = mg.to_numpy(mg.solve_block_tridiagonal(eye, place.put(d, 2), -eye, place.put(b, 2)))
    np.testing.assert_allclose(x.reshape(2, 3, 10, 1), np.linalg.solve(a, b.reshape(3, 10, 1)))


@pytest.mark.parametrize("half", [1, 3, 17])
def test_singular_and_undefined_systems_leave_the_others_right(place, half):
    ab, b = band(half, half, 40, float, (2, 3)), random((40, 2))
    ab[1, 1, :, 7], ab[0, 2, half, 3] = 0, np.inf
    placed = place.put(ab, (1, 2, -1, -1))
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.to_numpy(mg.solve_banded((half, half), placed, b))
    assert (caught.value.index, caught.value.batch_index) == (7, (1, 1))
    x = mg.to_numpy(mg.solve_banded((half, half), placed, b, on_singular="nan"))
    assert np.isnan(x).all(axis=(2, 3)).tolist() == [[0, 0, 1], [0, 1, 0]]
    assert backward_error(dense_of_band(half, half, ab[1, 2]), x[1, 2], b) < 8 * eps(float)


def test_a_pivot_that_is_rounding_error_is_singular(here, dtype):
    """Each row of this diffusion with free ends sums to zero, but for rounding."""
    links = np.random.default_rng(0).uniform(1, 2, (29, 2, 2))
    dl, du = (
        np.pad(x, (ends, (0, 0), (0, 0)))
        for x, ends in ((links, (1, 0)), (links.swapaxes(1, 2), (0, 1)))
    )
    d = -(dl + du).sum(axis=2)[:, :, None] * np.eye(2)
    with pytest.raises(mg.SingularMatrixError):
        mg.solve_block_tridiagonal(
            *(here.put(x.astype(dtype)) for x in (dl, d, du, random((30, 2))))
        )


def test_rows_may_have_any_scale(here, dtype):
    blocks, b = random((3, 6, 3, 3), dtype), random((6, 3), dtype, 1)
    scales = (
        2.0 ** (np.resize([0.8, 0, -0.8, 0.1], (6, 3)) * np.finfo(dtype).maxexp).round()
    ).astype(dtype)
    x = mg.solve_block_tridiagonal(*here.put(blocks * scales[..., None]), b * scales)
    assert backward_error(dense_of_blocks(*blocks), x.reshape(-1), b.ravel()) < 8 * eps(dtype)


def test_empty_problems(place):
    for ab, b in (((0, 7, 4), (4, 1)), ((7, 0), (0,)), ((7, 4), (4, 0))):
        x = mg.solve_banded((3, 3), place.put(np.ones(ab)), np.ones(b))
        assert mg.to_numpy(x).shape == (*ab[:-2], *b)
    d = place.put(np.ones((0, 2, 2)))
    assert mg.to_numpy(mg.solve_block_tridiagonal(d, d, d, np.ones((0, 2)))).shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mg.solve_banded((1, -1), np.ones((1, 3)), np.ones(3)), "l_and_u"),
        (lambda: mg.solve_banded(1, np.ones((3, 3)), np.ones(3)), "l_and_u"),
        (lambda: mg.solve_banded((1, 1), np.ones((2, 3)), np.ones(3)), r"\(\.\.\., 3, n\)"),
        (lambda: mg.solve_banded((1, 1), np.ones((3, 3)), 1), r"\(3, 3\) and \(\)"),
        (lambda: mg.solve_banded((1, 1), np.ones((2, 3, 3)), np.ones((4, 3, 1))), "broadcast"),
        (lambda: mg.solve_block_tridiagonal(1, np.eye(2), np.eye(2), np.ones((3, 2))), "dl must"),
        (lambda: mg.solve_block_tridiagonal(*np.ones((3, 2, 2, 2)), np.ones((3, 2))), "d must"),
        (lambda: mg.solve_block_tridiagonal(*np.ones((3, 2, 2)), np.ones(2)), "b must"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
