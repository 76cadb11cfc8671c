import numpy as np
import pytest
import scipy.io
import scipy.linalg

import multigpu as mg
from tests.support import backward_error, definite, eps, random, transposed

PUBLIC = {
    "1138_bus": ("gen", "pos"),
    "bcsstk03": ("gen", "pos"),
    "mhd1280b": ("gen", "pos"),
    "west0067": ("gen",),
    "west0479": ("gen",),
    "jpwh_991": ("gen",),
    "young1c": ("gen",),
    "tumorAntiAngiogenesis_2": ("gen",),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_matrices(place, public_matrix, name):
    a = scipy.io.mmread(public_matrix(name), spmatrix=False).toarray()
    n = len(a)
    b = random((n, 2), a.dtype)
    for assume_a in PUBLIC[name]:
        x = mg.solve(place.put(a), b, assume_a=assume_a, block=n // 9)
        assert backward_error(a, x, b) <= n * eps(a.dtype)


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
@pytest.mark.parametrize("block", [None, 2])
def test_uneven_chunks(place, assume_a, block):
    a = 4 * np.eye(5) + np.eye(5, k=1) + np.eye(5, k=-1)
    b = place.put([6, 12, 18, 24, 24], chunks=2)
    x = mg.solve(place.put(a, chunks=2), b, assume_a=assume_a, block=block)
    np.testing.assert_allclose(mg.to_numpy(x), [1, 2, 3, 4, 5], rtol=1e-14)


@pytest.mark.parametrize("chunks", [(13, 70), (70, 9), ((1, 0, 40, 29), (33, 36, 1)), -1])
def test_any_input_chunks(lazy, chunks):
    a, b = definite(70), random((70, 5))
    for assume_a in ("gen", "pos"):
        x = mg.solve(lazy.put(a, chunks), lazy.put(b, (31, 2)), assume_a=assume_a, block=16)
        assert backward_error(a, x, b) < 70 * eps(float)


def test_more_right_hand_sides_than_rows(place):
    a, b = random((40, 40)), random((40, 2400))
    assert backward_error(a, mg.solve(place.put(a), place.put(b), block=16), b) < 40 * eps(float)


@pytest.mark.parametrize("block", [None, 1])
@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_sizes_zero_and_one(place, assume_a, block):
    def solve(a, b):
        return mg.to_numpy(mg.solve(place.put(a), place.put(b), assume_a=assume_a, block=block))

    assert solve([[4]], [6]) == 1.5
    assert solve(np.empty((0, 0)), np.empty(0)).shape == (0,)
    assert solve(np.empty((0, 0)), np.empty((0, 3))).shape == (0, 3)
    assert solve(np.eye(3), np.empty((3, 0))).shape == (3, 0)


def test_empty_factors(place):
    nothing = place.put(np.empty((0, 0)))
    assert mg.to_numpy(mg.cholesky(nothing)).shape == (0, 0)
    assert mg.Cholesky(nothing).logdet() == 0
    assert mg.LU(nothing).slogdet() == (1, 0)
    for m, n in ((0, 3), (3, 0)):
        shapes = [mg.to_numpy(x).shape for x in mg.lu(place.put(np.empty((m, n))))]
        assert shapes == [(m,), (m, 0), (0, n)]
    assert mg.to_numpy(mg.solve_triangular(nothing, np.empty(0))).shape == (0,)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_solve_triangular_reads_one_triangle(place, lower, unit):
    full = random((45, 45), complex) / 10 + 2 * np.eye(45)
    read = np.tri(45, k=-unit, dtype=bool) if lower else np.tri(45, k=-unit, dtype=bool).T
    a, b = np.where(read, full, 0) + unit * np.eye(45), random((45, 2), complex)
    littered = place.put(np.where(read, full, np.nan), chunks=(20, 11))
    for trans, block in zip("NTCN", (16, 16, 16, None), strict=True):
        x = mg.solve_triangular(
            littered, b, lower=lower, trans=trans, unit_diagonal=unit, block=block
        )
        assert backward_error(transposed(a, trans), x, b) < 10 * eps(complex)


def test_solve_triangular_names_the_first_zero(place):
    a = np.triu(np.ones((40, 40)))
    a[[21, 35], [21, 35]] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.solve_triangular(place.put(a), np.ones(40), block=16)
    assert caught.value.index == 21


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_is_not_finite_is_named_by_its_global_position(place, value, block):
    a, b = definite(50), random((50, 3))
    bad_a, bad_b = a.copy(), b.copy()
    bad_a[41, 35] = bad_b[33, 2] = value
    for options in ({}, {"assume_a": "pos"}):
        with pytest.raises(ValueError, match=f"a holds {value} at row 41, column 35"):
            mg.solve(place.put(bad_a, chunks=20), b, block=block, **options)
    with pytest.raises(ValueError, match=f"b holds {value} at row 33, column 2"):
        mg.solve(place.put(a), place.put(bad_b, chunks=20), block=block)
    assert backward_error(a, mg.solve(place.put(a), b, block=block), b) < 50 * eps(float)


def test_finite_entries_whose_sum_overflows_are_accepted(here):
    a = np.array([[1e308, 0], [1e308, 1e308]])
    np.testing.assert_allclose(mg.to_numpy(mg.LU(here.put(a)).U), 1e308 * np.eye(2))


def with_condition(n, condition, dtype):
    u, v = (np.linalg.qr(random((n, n), np.result_type(dtype, float), seed))[0] for seed in (1, 2))
    return (u * np.geomspace(1, 1 / condition, n) @ v).astype(dtype)


def test_a_matrix_singular_to_working_precision_warns_the_caller(place, dtype):
    a = place.put(with_condition(40, 100 / eps(dtype), dtype))
    with pytest.warns(mg.IllConditionedWarning) as caught:
        mg.solve(a, np.ones(40, dtype), block=16)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("trans", ["N", "T", "C"])
def test_a_factor_warns_at_every_solve(here, trans):
    f = mg.LU(here.put(with_condition(30, 1e19, complex)))
    for _ in range(2):
        with pytest.warns(mg.IllConditionedWarning):
            f.solve(np.ones(30), trans=trans)


def test_a_definite_matrix_warns_too(here):
    with pytest.warns(mg.IllConditionedWarning):
        mg.solve(here.put(scipy.linalg.hilbert(12)), np.ones(12), assume_a="pos")


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_matrix_that_is_only_badly_conditioned_does_not_warn(here, dtype, scale):
    a = with_condition(200, 1e-3 / eps(dtype), dtype) * dtype.type(scale)
    b = a @ np.ones(200, dtype)
    assert backward_error(a, mg.solve(here.put(a), b), b) < 200 * eps(dtype)
