import numpy as np
import pytest
import scipy.io

import multigpu as mg
from tests.support import is_near, random, wide, with_singular_values


def agree(ours, a, b, **options):
    theirs = np.linalg.lstsq(a, b, **options)
    assert ours[2] == theirs[2] and type(ours[2]) is int
    for i in (0, 1, 3):
        assert ours[i].dtype == theirs[i].dtype
        assert is_near(ours[i], theirs[i], theirs[i].dtype)


@pytest.mark.parametrize("shape", [(40, 25), (25, 40), (300, 9), (9, 300), (20, 20)])
@pytest.mark.parametrize("deficient", [False, True])
def test_as_numpy(here, dtype, shape, deficient):
    values = np.linspace(2, 1, min(shape)) * (np.arange(min(shape)) < (6 if deficient else 99))
    a, b = with_singular_values(shape, values, dtype), random((shape[0], 3), dtype)
    for block in (None, 8):
        agree(mg.lstsq(here.put(a), here.put(b), rcond=1e-4, block=block), a, b, rcond=1e-4)


@pytest.mark.parametrize(("shape", "block"), [((300, 9), None), ((9, 300), None), ((20, 8), 4)])
def test_in_chunks(lazy, shape, block):
    a, b = random(shape, complex), random(shape[0], seed=1)
    agree(mg.lstsq(lazy.put(a, 50), lazy.put(b, 70), block=block), a, b)


def test_the_conjugate_is_not_forgotten(place):
    x = mg.lstsq(place.put(np.array([[1, 1j], [1j, 2], [1, 1]]), 2), [1, 2j, 3])[0]
    assert np.allclose(mg.to_numpy(x), [1.875, 0.1875 + 0.1875j], rtol=1e-14, atol=0)


def test_a_dependent_column_gives_the_shortest_solution(place):
    a = np.array([(0, 1, 0, 1, 2, 0), (0, 2, 0, 0, 1, 0), (1, 0, 1, 0, 0, 4), (0, 0, 0, 2, 3, 0)]).T
    x, residuals, rank, _ = mg.lstsq(place.put(a, 2), [1, 0, 0, 0, 0, 0])
    assert np.allclose(mg.to_numpy(x), [0, 0, 1 / 18, 0], rtol=0, atol=1e-15)
    assert (rank, residuals.shape) == (3, (0,))


@pytest.mark.parametrize("block", [None, 256])
def test_a_surveying_problem(place, public_matrix, block):
    a = scipy.io.mmread(public_matrix("well1850"), spmatrix=False).toarray()
    b = np.ravel(scipy.io.mmread(public_matrix("well1850_rhs1")))
    x, residuals, rank, _ = mg.lstsq(place.put(a), b, block=block)
    assert rank == 712
    assert np.linalg.norm(wide(x)) == pytest.approx(16184.10251, rel=1e-9)
    assert wide(residuals)[0] ** 0.5 == pytest.approx(1.278139346, rel=1e-9)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (4, 2)])
def test_nothing_and_zeros(place, shape):
    a, b = np.zeros(shape), np.arange(shape[0]) + 1.0
    agree(mg.lstsq(place.put(a), b), a, b)


def test_extreme_scales(here):
    a, b = random((30, 5)), random(30, seed=1)
    x = mg.lstsq(here.put(a * 1e-200), here.put(b * 1e-190))[0]
    assert is_near(x, np.linalg.lstsq(a, b)[0] * 1e10, float)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.ones((3, 2)), np.ones(2), {}, r"\(3, 2\) and \(2,\)"),
        (np.ones((2, 3, 2)), np.ones((4, 3, 1)), {}, "must broadcast"),
        (np.ones((3, 2)), np.ones(3), {"rcond": "auto"}, "rcond"),
        (np.ones((3, 2)), [1, np.nan, 1], {}, "b holds nan at row 1"),
        ([[1, 1, np.inf]], [1], {}, "transpose of a holds inf at row 2, column 0"),
    ],
)
def test_bad_input(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        mg.lstsq(a, b, **options)


@pytest.mark.parametrize("rows", [100, 300_000])
def test_single_precision_keeps_good_columns_and_drops_dependent_ones(here, rows):
    t = np.linspace(0, 100, rows, dtype="f4")
    x, _, rank, _ = mg.lstsq(here.put(np.c_[np.ones_like(t), t, t]), 3 + 2 * t)
    assert rank == 2
    assert np.allclose(mg.to_numpy(x), [3, 1, 1], rtol=1e-3)


def test_the_ends_of_the_range(here):
    assert mg.to_numpy(mg.lstsq(here.put(np.ones((4, 1))), np.full(4, 1e308))[0]) == pytest.approx(
        1e308
    )
    tiny = np.array([[1, 0], [0, 1e-10], [0, 0]]) * 1e-297
    assert np.allclose(mg.to_numpy(mg.lstsq(here.put(tiny), 100 * tiny.sum(axis=1))[0]), 100)
