import time

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.support import backward_error, definite, eps, random, relative_error, transposed, wide


def definite_stack(batch, n, dtype=np.float64):
    matrices = [definite(n, dtype, seed) for seed in range(np.prod(batch))]
    return np.reshape(matrices, (*batch, n, n))


def worst_backward_error(a, x, b):
    x = mg.to_numpy(x)
    a, b = (np.broadcast_to(v, (*x.shape[:-2], *v.shape[-2:])) for v in (a, b))
    return max(backward_error(a[i], x[i], b[i]) for i in np.ndindex(x.shape[:-2]))


@pytest.mark.parametrize("n", [1, 5, 40, 300])
def test_a_stack_equals_a_loop(here, dtype, n):
    a, spd = random((2, 3, n, n), dtype), definite_stack((2, 3), n, dtype)
    b, tolerance = random((2, 3, n, 2), dtype), (n + 4) * eps(dtype)
    littered = here.put(np.where(np.tri(n), spd, np.nan))
    l = np.linalg.cholesky(wide(spd))
    assert relative_error(mg.cholesky(littered), l) < tolerance
    assert relative_error(mg.cholesky(littered, upper=True), l.conj().swapaxes(2, 3)) < tolerance
    assert worst_backward_error(spd, mg.solve(littered, b, assume_a="pos"), b) < tolerance
    x = mg.solve(here.put(a), b)
    assert x.dtype == dtype
    assert worst_backward_error(a, x, b) < tolerance
    for trans in "NTC":
        x = mg.solve_triangular(littered, b, lower=True, trans=trans)
        triangles = np.array([[transposed(np.tril(m), trans) for m in row] for row in spd])
        assert worst_backward_error(triangles, x, b) < tolerance
    x = mg.solve_triangular(here.put(a / n), b, unit_diagonal=True)
    assert worst_backward_error(np.triu(a / n, 1) + np.eye(n), x, b) < tolerance


@pytest.mark.parametrize(
    "shape", [(4, 4), (7, 3), (3, 7), (40, 40), (30, 20), (20, 30), (300, 280)]
)
def test_lu_of_any_shape_and_rank(place, shape):
    a = random((5, *shape))
    a[2, :, 1] = 0
    p, l, u = mg.lu(place.put(a, (2, 3, -1) if max(shape) < 10 else "auto"))
    l, u = mg.to_numpy(l), mg.to_numpy(u)
    assert np.array_equal(p[0], scipy.linalg.lu(a[0], p_indices=True)[0])
    assert relative_error(np.take_along_axis(l, p[:, :, None], 1) @ u, a) < 1e-14
    assert abs(l).max() == 1
    assert not np.triu(l, 1).any()
    assert not np.tril(u, -1).any()


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [((4, 1), (3, 5, 2)), ((4,), (5, 2)), ((), (3, 2, 5, 2)), ((1,), (4, 5, 1)), ((3, 2), (5,))],
)
def test_broadcasting_is_numpys(place, of_a, of_b):
    a, b = random((*of_a, 5, 5)) + 5 * np.eye(5), random(of_b)
    x = mg.solve(place.put(a, 2), place.put(b, 3))
    assert type(x) is type(place.put(b))
    np.testing.assert_allclose(mg.to_numpy(x), np.linalg.solve(a, b), 1e-11)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (2, 0, 1, 1)])
def test_empty_stacks(place, shape):
    a = place.put(np.empty(shape))
    for result in (mg.cholesky(a), mg.solve(a, a), mg.solve_triangular(a, a), *mg.lu(a)[1:]):
        assert mg.to_numpy(result).shape == shape


@pytest.mark.parametrize("n", [4, 20])
def test_errors_name_the_matrix(place, n):
    a = definite_stack((4, 3), n)
    a[2, 1, :, 3] = a[2, 1, 3] = 0
    placed = place.put(a, (1, 2, n, n))
    for call, error in [
        (lambda: mg.cholesky(placed), mg.NotPositiveDefiniteError),
        (lambda: mg.solve(placed, np.ones(n)), mg.SingularMatrixError),
        (lambda: mg.solve_triangular(placed, np.ones(n)), mg.SingularMatrixError),
    ]:
        with pytest.raises(error, match=r"\(2, 1\)") as caught:
            call()
        assert (caught.value.index, caught.value.batch_index) == (3, (2, 1))
    a[3, 2, 2, 1] = np.nan
    with pytest.raises(ValueError, match=r"matrix \(3, 2\), at row 2, column 1"):
        mg.lu(place.put(a, (1, 2, n, n)))


def test_the_warning_names_the_matrix(place):
    a = definite_stack((6,), 14)
    a[2] = scipy.linalg.hilbert(14) + 1e-13 * np.eye(14)
    mg.solve(place.put(a), np.ones(14))
    a[4] = scipy.linalg.hilbert(14)
    with pytest.warns(mg.IllConditionedWarning, match=r"matrix \(4,\)"):
        mg.solve(place.put(a), np.ones(14))


def test_more_matrices_than_one_batched_call_takes(here):
    a, b = random((70_000, 3, 3)) + 8 * np.eye(3), random((70_000, 3, 1))
    np.testing.assert_allclose(a @ mg.to_numpy(mg.solve(here.put(a), b)), b, atol=1e-14)
    l = mg.to_numpy(mg.cholesky(here.put(a)))
    np.testing.assert_allclose(np.tril(l @ l.swapaxes(1, 2)), np.tril(a), atol=1e-14)


def test_one_chunk_is_spread_over_the_workers(team):
    start = time.time()
    mg.cholesky(mg.asarray(definite_stack((8,), 3), chunks=-1))
    tasks = [t for t in team.snapshot()["tasks"] if t["started"] > start and t["flops"]]
    assert len({task["worker"] for task in tasks}) == len(team.devices)


def test_stacks_that_do_not_broadcast_and_factors_of_stacks():
    with pytest.raises(ValueError, match=r"\(2, 3, 3\) and \(4, 3, 1\)"):
        mg.solve(np.ones((2, 3, 3)), np.ones((4, 3, 1)))
    with pytest.raises(ValueError, match="one matrix"):
        mg.LU(np.ones((2, 3, 3)))


def test_one_matrix_with_a_stack_in_awkward_chunks(lazy):
    a, b = random((2, 2)), random((3, 2, 4))
    placed = lazy.put(b, ((0, 1, 2), (1, 1), (2, 2)))
    np.testing.assert_allclose(mg.to_numpy(mg.solve(a, placed)), np.linalg.solve(a, b), 1e-13)
    assert mg.to_numpy(mg.solve_triangular(a, placed[:, :, :0])).shape == (3, 2, 0)
    assert mg.to_numpy(mg.expm(lazy.put(np.ones((0, 0)), ((0, 0), (0, 0, 0))))).shape == (0, 0)
