import dask.array as da
import numpy as np
import pytest

import multigpu as mg
from tests.support import backward_error, definite, eps, random, relative_error


@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU])
def test_arrays_outlive_their_factor(place, factor):
    a = definite(40)
    with factor(place.put(a), block=16) as f:
        l, x = f.L, f.solve(a)
    for _ in range(2):
        factor(place.put(definite(40, seed=1)), block=16).close()  # reuses the freed memory
    assert relative_error(x, np.eye(40)) < 1e-14
    assert np.linalg.matrix_rank(mg.to_numpy(l)) == 40
    assert "closed" in repr(f)
    for use in (lambda: f.L, lambda: f.solve(a)):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("block", [None, 16])
def test_inputs_are_never_modified(place, block):
    a, b = np.asfortranarray(definite(40)), np.asfortranarray(random((40, 2)))
    placed_a, placed_b = place.put(a.copy("F")), place.put(b.copy("F"))
    for solve in (mg.solve, mg.solve_triangular):
        solve(placed_a, placed_b, block=block)
    mg.cholesky(placed_a, block=block)
    assert np.array_equal(mg.to_numpy(placed_a), a)
    assert np.array_equal(mg.to_numpy(placed_b), b)


@pytest.mark.parametrize("block", [None, 16])
def test_any_strides(here, block):
    big, sides = random((90, 135)), random((90, 6))
    views = (np.s_[::2, ::3], np.s_[::-2, 1::3], np.s_[45:, 134:89:-1])
    for view in views:
        x = mg.solve(here.put(big)[view], here.put(sides)[::-2, ::2], block=block)
        assert backward_error(big[view], x, sides[::-2, ::2]) < 45 * eps(float)
    repeated = here.xp.broadcast_to(here.put(sides)[:45, :1], (45, 3))
    x = mg.solve(here.put(big)[views[0]].T, repeated, block=block)
    assert backward_error(big[views[0]].T, x, repeated) < 45 * eps(float)


@pytest.mark.parametrize(
    ("of_a", "of_b", "expected"),
    [("i4", "i8", "f8"), ("f4", "i1", "f8"), ("f4", "f4", "f4"), ("f4", "c8", "c8"),
     ("f8", "c8", "c16"), ("c8", "f8", "c16"), ("?", "f4", "f8"), (">f8", ">f4", "f8")],
)  # fmt: skip
def test_dtypes_promote_as_in_numpy(place, of_a, of_b, expected):
    a, b = np.array([[1, 0], [1, 1]], of_a), np.array([2, 5], of_b)
    b = b * (1 + 1j) if b.dtype.kind == "c" else b
    placed = place.put(a if a.dtype.isnative or not place.on_gpu else a.astype("f8"))
    for x in (mg.solve(placed, b, block=1), mg.LU(placed, block=1).solve(b)):
        assert x.dtype == mg.to_numpy(x).dtype == expected
        assert np.array_equal(mg.to_numpy(x), [b[0], b[1] - b[0]])


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU])
def test_a_numpy_factor_follows_its_right_hand_sides(place, factor, block):
    a = definite(40) if factor is mg.Cholesky else random((40, 40))
    b = place.put(random((40, 2)))
    x = factor(a, block=block).solve(b)
    assert type(x) is type(b)
    assert backward_error(a, x, b) < 40 * eps(float)


def test_results_are_of_the_operands_kind(place):
    a = place.put(definite(20))
    f = mg.LU(a, block=8)
    for result in (f.L, f.U, f.solve(np.ones(20)), mg.solve(np.eye(20), a)):
        assert type(result) is type(a)
        if isinstance(result, da.Array):
            kinds = result.map_blocks(
                lambda x, name=place.xp.__name__: np.array(
                    [isinstance(x, __import__(name).ndarray)]
                ),
                drop_axis=range(1, result.ndim),
                meta=np.array([True]),
            )
            assert kinds.compute().all()
    assert type(f.perm) is np.ndarray


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.solve(np.eye(3), np.ones(4)), ValueError, r"\(3, 3\) and \(4,\)"),
        (lambda: mg.solve(np.ones((3, 2)), np.ones(3)), ValueError, r"\(3, 2\) and \(3,\)"),
        (lambda: mg.solve(np.eye(3), 1), ValueError, r"\(3, 3\) and \(\)"),
        (lambda: mg.LU(np.eye(3)).solve(np.ones((2, 3))), ValueError, r"\(3, 3\) and \(2, 3\)"),
        (lambda: mg.LU(np.ones((3, 2))).solve(np.ones(3)), ValueError, "square"),
        (lambda: mg.LU(np.ones((3, 2))).slogdet(), ValueError, "square"),
        (lambda: mg.cholesky(np.ones(3)), ValueError, r"\(3,\)"),
        (lambda: mg.Cholesky(np.ones((2, 3))), ValueError, r"\(2, 3\)"),
        (lambda: mg.LU(np.eye(2), block=0), ValueError, "block must be a positive integer"),
        (lambda: mg.LU(np.eye(2), block=1.5), ValueError, "block must be a positive integer"),
        (lambda: mg.LU(np.eye(2)).solve([1, 2], trans="H"), ValueError, "'N', 'T', 'C'"),
        (lambda: mg.solve(np.eye(2), [1, 2], assume_a="spd"), ValueError, "'gen', 'pos'"),
        (lambda: mg.solve([["a"]], [1]), TypeError, "must hold numbers"),
        (lambda: mg.lu(np.eye(2, dtype="f2")), TypeError, "float16"),
        (lambda: mg.lu(np.eye(2, dtype=np.longdouble)), TypeError, "not supported"),
        (lambda: mg.lu(np.ma.masked_equal(np.eye(2), 0)), TypeError, "masked"),
        (lambda: mg.lu(__import__("scipy.sparse").sparse.eye(2)), TypeError, "toarray"),
        (lambda: mg.lu(da.eye(2)[da.ones(2) > 0]), ValueError, "compute_chunk_sizes"),
    ],
)
def test_bad_input(no_cluster, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_matrix_that_cannot_fit_is_refused_with_the_numbers(here):
    huge = here.xp.broadcast_to(here.xp.ones(1), (10**6, 10**6))
    with pytest.raises(mg.OutOfMemoryError) as caught:
        mg.LU(huge)
    assert caught.value.needed >= 8 * 10**12 > caught.value.free > 0
