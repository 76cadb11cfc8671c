import numpy as np
import pytest

import multigpu as mg
from tests.batched.bands import backward_error, solve, systems
from tests.support import eps, random

LENGTHS = [
    1,
    2,
    3,
    4,
    5,
    16,
    31,
    64,
    81,
    100,
    256,
    513,
    1023,
    1024,
    1025,
    2048,
    3001,
    4096,
    4099,
    40_000,
]


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("dominant", [True, False])
def test_every_length_along_either_axis(here, dtype, n, dominant):
    count = 37 if n < 2000 else 5
    for axis, shape in ((1, (count, n)), (0, (n, count))):
        operands = systems(shape, dtype, dominant)
        for periodic in (False, True):
            x = solve(here, *operands, axis=axis, periodic=periodic)
            assert x.dtype == dtype
            assert backward_error(*operands, x, axis=axis, periodic=periodic) < (16 + n**0.5) * eps(
                dtype
            )


def test_the_smallest_sizes(place):
    assert solve(place, [], [2], [], [3]) == 1.5
    np.testing.assert_allclose(solve(place, [2], [4, 3], [1], [6, 8]), [1, 2], 1e-15)
    assert solve(place, 1, 4, 1, np.empty((0, 5))).shape == (0, 5)
    assert solve(place, 1, 4, 1, np.empty((5, 0))).shape == (5, 0)


def test_wrapped_entries_add_up(place):
    assert solve(place, [1], [2], [5], [16], periodic=True) == 2
    x = solve(place, [1, 2], [8, 9], [3, 4], [16, 24], periodic=True)
    np.testing.assert_allclose(x, [1, 2], 1e-15)


@pytest.mark.parametrize("corner", [9, np.nan])
def test_unused_corners_are_not_read(place, corner):
    x = solve(place, [corner, 1, 1], [4, 4, 4], [1, 1, corner], [6, 12, 14])
    np.testing.assert_allclose(x, [1, 2, 3], 1e-15)
    x = solve(place, [corner, 1, 1, 1], [4] * 4, [1, 1, 1, corner], [6, 12, 18, 19])
    np.testing.assert_allclose(x, [1, 2, 3, 4], 1e-15)


@pytest.mark.parametrize("diagonal", [0, 1e-20, 1e-9])
def test_systems_that_need_pivoting(place, diagonal):
    x = solve(place, 1, diagonal, 1, np.array([2, 4, 6, 3]) + diagonal * np.arange(1, 5))
    np.testing.assert_allclose(x, [1, 2, 3, 4], 1e-14)


def test_badly_scaled_rows_are_neither_singular_nor_inaccurate(here):
    dl, d, du, b = systems((20, 200), dominant=False)
    scale = 10.0 ** np.random.default_rng(0).integers(-100, 100, d.shape)
    x = solve(here, dl * scale, d * scale, du * scale, b * scale)
    assert backward_error(dl, d, du, b, x) < 16 * eps(float)


def test_numpy_coefficients_join_a_placed_field(place):
    dl, d, du, _ = systems(7)
    b = random((5, 7, 3))
    x = mg.solve_tridiagonal(dl[1:], d, du[:-1], place.put(b, (2, 3, 3)), axis=1)
    dl, d, du = (v[:, None] for v in (dl, d, du))
    assert backward_error(dl, d, du, b, x, axis=1) < 16 * eps(float)


@pytest.mark.parametrize("n", [6, 64, 5000])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_stay_in_their_own_systems(place, n, axis):
    operands = systems((10, n))
    for i, operand in enumerate(operands):
        operand[2 * i + 1, n // 2] = (np.nan, np.inf)[i % 2]
    x = solve(place, *(np.ascontiguousarray(v if axis else v.T) for v in operands), axis=axis)
    x, good = x if axis else x.T, [0, 2, 4, 6, 8, 9]
    assert np.isnan(x[[1, 3, 5, 7]]).all()
    assert backward_error(*(v[good] for v in operands), x[good]) < 16 * eps(float)


def test_an_overflowing_solution_stays_in_its_own_system(here):
    dl, d, du, b = systems((9, 8))
    dl[4], d[4], du[4], b[4] = 0, 1e-200, 0, 1e200
    x, good = solve(here, dl, d, du, b), np.arange(9) != 4
    assert not np.isfinite(x[4]).any()
    assert backward_error(dl[good], d[good], du[good], b[good], x[good]) < 16 * eps(float)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_singular_system_is_named_by_its_global_position(place, order):
    dl, d, du, b = (np.asarray(v, order=order) for v in systems((4, 6, 5)))
    for i, k in ((2, 3), (3, 1)):
        dl[i, 5, k] = d[i, 4, k] = du[i, 3, k] = 0
    with pytest.raises(mg.SingularMatrixError, match=r"system \((2, 3|3, 1)\)") as caught:
        solve(place, dl, d, du, b, axis=1, chunks=(2, 6, 5))
    assert (caught.value.index, caught.value.batch_index) == (4, (2, 3))

    x = solve(place, dl, d, du, b, axis=1, chunks=(2, 6, 2), on_singular="nan")
    assert np.argwhere(np.isnan(x).all(axis=1)).tolist() == [[2, 3], [3, 1]]
    assert np.isnan(x).sum() == 12
    assert backward_error(dl[:2], d[:2], du[:2], b[:2], x[:2], axis=1) < 16 * eps(float)


@pytest.mark.parametrize("n", [3, 10, 100, 1000, 6000])
@pytest.mark.parametrize("scale", [1, 0.3])
def test_laplacians_with_a_null_space_are_singular(here, n, scale):
    b, free_ends = random(n), np.r_[1, np.full(n - 2, 2), 1]
    with pytest.raises(mg.SingularMatrixError):
        solve(here, -scale, scale * free_ends, -scale, b)
    with pytest.raises(mg.SingularMatrixError):
        solve(here, -scale, 2 * scale, -scale, b, periodic=True)
    x = solve(here, -scale, 2 * scale, -scale, b)
    assert backward_error(-scale, 2 * scale, -scale, b, x) < 16 * eps(float)


def test_python_scalars_do_not_promote(place):
    b = np.ones(4, np.float32)
    assert solve(place, 1, 4.0, 1, b).dtype == np.float32
    assert solve(place, 1j, 4.0, 1, b).dtype == np.complex64
    assert solve(place, 1, np.full(4, 4), 1, b).dtype == np.float64


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ((np.ones(2), 4, 1, np.ones(5)), {}, r"dl \(2,\).*b \(5,\)"),
        ((1, np.ones(4), 1, np.ones(5)), {}, r"d \(4,\).*b \(5,\)"),
        ((np.ones(4), 4, 1, np.ones(5)), {"periodic": True}, r"dl \(4,\)"),
        ((1, np.ones((2, 5)), 1, np.ones((3, 5))), {}, r"d \(2, 5\).*b \(3, 5\)"),
        ((1, 4, 1, 2.0), {}, "at least one axis"),
        ((1, 4, 1, np.ones(5)), {"axis": 1}, "axis 1"),
        ((1, 4, 1, np.ones(5)), {"on_singular": "ignore"}, "'raise', 'nan'"),
    ],
)
def test_bad_input(operands, options, message):
    with pytest.raises(ValueError, match=message):
        mg.solve_tridiagonal(*operands, **options)


@pytest.mark.parametrize("n", [1, 2, 16, 37, 512, 700, 3000, 9000])
@pytest.mark.parametrize("axis", [0, 1])
def test_one_matrix_for_many_right_hand_sides(here, monkeypatch, dtype, n, axis):
    if here.on_gpu:
        monkeypatch.setattr("multigpu.backend.cuda.banded.SHARED_FROM", 2)
    b = random((19, n) if axis else (n, 19), dtype)
    spoiled = b.copy()
    np.moveaxis(spoiled, axis, 1)[7, -1] = np.inf
    second_difference = [np.full(n, value, dtype) for value in (-1, 2, -1)]
    for diagonals in (systems(n, dtype)[:3], systems(n, dtype, False)[:3], second_difference):
        x = solve(here, *diagonals, spoiled, axis=axis)
        x, good = np.moveaxis(x, axis, 1), np.arange(19) != 7
        assert np.isnan(x[7]).all()
        error = backward_error(*diagonals, np.moveaxis(b, axis, 1)[good], x[good])
        assert error < (16 + n**0.5) * eps(dtype)
    with pytest.raises(mg.SingularMatrixError):
        solve(here, 0, 0, 1, b, axis=axis)


@pytest.mark.parametrize("periodic", [False, True])
def test_rounding_errors_that_add_up_over_a_long_system_do_not_hide_a_null_space(here, periodic):
    for seed in range(3):
        du = -np.random.default_rng(seed).integers(1, 10, 200_000)
        du[-1] *= periodic
        dl = np.roll(du, 1)
        with pytest.raises(mg.SingularMatrixError):
            solve(here, dl, -dl - du, du, random(len(du)), periodic=periodic)


def test_a_small_last_pivot_that_few_rows_feed_is_not_singular(here):
    dl, d, du, b = systems(2000, np.float32)
    dl[-2:], d[-2:], du[-2] = (0, 1), (1, 1 + 2e-5), 1
    assert backward_error(dl, d, du, b, solve(here, dl, d, du, b)) < 16 * eps(np.float32)


def test_a_small_inner_pivot_that_is_known_exactly_is_not_singular(here):
    dl, d, du, b = systems(2000, np.float32)
    dl[900], d[900], du[899], dl[901] = 0, 1e-5, 1, 1e-5
    assert backward_error(dl, d, du, b, solve(here, dl, d, du, b)) < 16 * eps(np.float32)


@pytest.mark.parametrize("size", [1e-310, 1e-160, 1e160, 4e307])
def test_complex_pivots_and_solutions_of_extreme_size(no_cluster, size):
    """A tiny column makes a tiny pivot, however the rows are scaled. Its square is out of range."""
    column = min(size, 1 / size) * (3 + 4j)
    x = mg.solve_tridiagonal([0], [1, column], [column], [2 * column, column])
    np.testing.assert_allclose(x, [column, 1], 1e-12)
    x = mg.solve_tridiagonal([column], [2 * column, 1], [1], [3 * column, 2 * column])
    np.testing.assert_allclose(x, [1, column], 1e-12)
    x = mg.solve_tridiagonal(0, 1 + 1j, 0, [size * (4 + 4j)])
    np.testing.assert_allclose(x, [4 * size], 1e-12)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_batch_of_many_axes_is_cut_without_losing_a_systems_place(no_cluster, periodic):
    dl, d, du, b = systems((3, 7, 90, 50))
    for place in ((2, 0, 0), (1, 5, 33)):
        dl[place][21] = d[place][20] = du[place][19] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.solve_tridiagonal(dl, d, du, b, periodic=periodic)
    assert (caught.value.index, caught.value.batch_index) == (20, (1, 5, 33))
    x = mg.solve_tridiagonal(dl, d, du, b, periodic=periodic, on_singular="nan")
    good = ~np.isnan(x).any(axis=-1)
    assert np.argwhere(~good).tolist() == [[1, 5, 33], [2, 0, 0]]
    error = backward_error(*(v[good] for v in (dl, d, du, b, x)), periodic=periodic)
    assert error < 16 * eps(float)
