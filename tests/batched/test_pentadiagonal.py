import numpy as np
import pytest

import multigpu as mg
from tests.batched.bands import backward_error, solve, systems
from tests.support import eps, random


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 21, 64, 255, 1024, 1027, 9000, 20_001])
@pytest.mark.parametrize("dominant", [True, False])
def test_every_length_along_either_axis(here, dtype, n, dominant):
    count = 21 if n < 2000 else 3
    for axis, shape in ((1, (count, n)), (0, (n, count))):
        operands = systems(shape, dtype, dominant, diagonals=5)
        x = solve(here, *operands, axis=axis)
        assert x.dtype == dtype
        assert backward_error(*operands, x, axis=axis) < (16 + n**0.5) * eps(dtype)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 8, 9])
def test_entries_that_point_outside_are_ignored_or_absent(place, n):
    ds, dl, d, du, dw, b = operands = systems(n, diagonals=5)
    x = solve(place, ds[2:], dl[1:], d, du[:-1], dw[:-2], b)
    assert backward_error(*operands, x) < 16 * eps(float)
    ds[:2] = dl[:1] = du[-1:] = dw[-2:] = np.nan
    np.testing.assert_allclose(solve(place, *operands, chunks=2), x, 1e-13)


def test_a_beam_which_is_definite_but_not_dominant(here):
    b = random((5, 300))
    x = solve(here, 1, -4, 6, -4, 1, b)
    assert backward_error(1, -4, 6, -4, 1, b, x) < 16 * eps(float)


def test_singular_and_undefined_systems(place):
    operands = systems((9, 6), diagonals=5)
    for k in range(5):
        operands[k][6 - k, 4] = 0  # column 4 of system 4
    operands[0][5, 1] = np.inf
    with pytest.raises(mg.SingularMatrixError) as caught:
        solve(place, *operands, axis=0, chunks=(4, 3))
    assert (caught.value.index, caught.value.batch_index) == (4, (4,))
    x, good = solve(place, *operands, axis=0, on_singular="nan"), [0, 2, 3, 5]
    assert np.isnan(x[:, [1, 4]]).all()
    assert backward_error(*(v[:, good] for v in (*operands, x)), axis=0) < 16 * eps(float)


def test_a_wrong_length_is_named():
    with pytest.raises(ValueError, match=r"ds \(6,\).*b \(7,\)"):
        mg.solve_pentadiagonal(np.ones(6), 1, 9, 1, 1, np.ones(7))
