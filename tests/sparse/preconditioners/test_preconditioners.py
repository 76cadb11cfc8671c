import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.backend.cpu import sparse_loops
from tests.sparse.matrices import arrow, block_diagonal, dominant, given, is_close, read, residual
from tests.support import eps, random, wide
from tests.work import lines_run


def explicit(preconditioner):
    identity = np.eye(preconditioner.shape[0], dtype=preconditioner.dtype)
    return np.linalg.inv(wide(preconditioner.solve(identity)))


def plain_ilu0(a, pattern, boost=0):
    """L U, by the textbook's dense loop."""
    a = wide(a).copy()
    for k in range(len(a)):
        a[k, k] = boost if abs(a[k, k]) <= boost else a[k, k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :]) * pattern[k + 1 :, k + 1 :]
    return (np.tril(a, -1) + np.eye(len(a))) @ np.triu(a)


def stored(m):
    m = m.tocoo()
    return scipy.sparse.coo_array((np.ones(m.nnz), m.coords), m.shape).toarray() > 0


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
@pytest.mark.parametrize("blocksize", [None, (2, 3)])
def test_each_workers_block_is_factored_without_fill(place, dtype, kind, blocksize):
    m = dominant(72, dtype, hermitian=kind == "ic0")
    a = given(place, m, blocksize)
    own = block_diagonal(a, m.tobsr(blocksize) if blocksize and place.name != "cupy" else m)
    pattern = stored(own)
    if kind == "ic0":
        pattern = np.tril(pattern) | np.tril(pattern).T
    found, expected = explicit(getattr(mg.sparse, kind)(a)), plain_ilu0(own.toarray(), pattern)
    assert abs(found - expected).max() < 36 * eps(dtype) * abs(expected).max()
    assert abs(expected - own.toarray()).max() > 1e-3  # so fill was dropped


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
def test_dense_rows_among_short_ones(here, kind):
    m = arrow(150, (0, 1, 70, 149)) + dominant(150, hermitian=True)
    found = explicit(getattr(mg.sparse, kind)(given(here, m)))
    expected = plain_ilu0(m.toarray(), stored(m))
    assert abs(found - expected).max() < 150 * eps(float) * abs(expected).max()


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_work_on_an_arrow_is_linear(no_cluster, monkeypatch, kind, where):
    monkeypatch.setattr(sparse_loops, "ilu0", sparse_loops.ilu0.py_func)

    def lines_for_each_row(n):
        m = arrow(n, [int(where * (n - 1))])
        return lines_run(lambda: getattr(mg.sparse, kind)(m)) / n

    assert lines_for_each_row(1000) < 1.1 * lines_for_each_row(100)


def test_jacobi(place):
    m, r = dominant(20, np.float32), random(20, complex)
    assert is_close(mg.sparse.jacobi(given(place, m)).solve(place.put(r)), r / m.diagonal())


def test_ic0_reads_the_lower_triangle_only(place):
    m, r = dominant(20, complex, hermitian=True), random(20, complex)
    spoiled = m.copy()
    spoiled.data[m.tocoo().col > m.tocoo().row] = np.nan
    z, expected = (mg.sparse.ic0(given(place, x)).solve(r) for x in (spoiled, m))
    assert is_close(z, mg.to_numpy(expected))


@pytest.mark.parametrize("kind", ["ilu0", "jacobi"])
def test_a_zero_pivot_names_its_global_row(place, kind):
    m = np.eye(40)
    m[32:34, 32:34] = [[1, 1], [1, kind == "ilu0"]]  # one that arises, and one that is missing
    m[38, 38] = 0
    with pytest.raises(mg.SingularMatrixError, match="zero pivot at row 33") as caught:
        getattr(mg.sparse, kind)(given(place, scipy.sparse.csr_array(m)))
    assert caught.value.index == 33


def test_boost_replaces_small_pivots(place, dtype):
    m = np.eye(12, dtype=dtype)
    m[:3, :3], m[11, 11] = [[0, 1, 0], [1, 2, 1], [0, 1, 3]], 0.1
    a = given(place, scipy.sparse.csr_array(m))
    own = block_diagonal(a, scipy.sparse.csr_array(m))
    expected = plain_ilu0(own.toarray(), stored(own) | np.eye(12, dtype=bool), boost=0.5)
    assert abs(explicit(mg.sparse.ilu0(a, boost=0.5)) - expected).max() < 300 * eps(dtype)


def test_ilu0_of_west0479_stops_at_row_0(place, public_matrix):
    with pytest.raises(mg.SingularMatrixError, match="row 0") as caught:
        mg.sparse.ilu0(given(place, read(public_matrix("west0479"))))
    assert caught.value.index == 0


def test_bcsstk03_needs_the_shift(place, public_matrix):
    m = read(public_matrix("bcsstk03"))
    a, b = given(place, m), m @ np.ones(112)
    with pytest.raises(mg.NotPositiveDefiniteError, match="shift") as caught:
        mg.sparse.ic0(a, shift=0)
    assert caught.value.index == 24
    preconditioner = mg.sparse.ic0(a)
    assert 0 < preconditioner.shift < 1
    assert mg.sparse.ic0(a, shift=0.25).shift == 0.25
    assert residual(m, mg.sparse.solve(a, b, preconditioner=preconditioner).x, b) <= 1e-8


def test_no_shift_helps_a_negative_diagonal(place):
    m = scipy.sparse.diags_array(np.where(np.arange(30) == 27, -1.0, 1)).tocsr()
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.sparse.ic0(given(place, m))
    assert caught.value.index == 27


def test_one_made_from_another_matrix_or_elsewhere_serves(lazy):
    m, b = dominant(60, hermitian=True), random(60)
    a, band = given(lazy, m), scipy.sparse.triu(scipy.sparse.tril(m, 3), -3).tocsr()
    for preconditioner in (mg.sparse.ic0(band), mg.sparse.ilu0(given(lazy, band, (5, 5)))):
        before = mg.to_numpy(preconditioner.solve(b))
        assert residual(m, mg.sparse.solve(a, b, preconditioner=preconditioner).x, b) <= 1e-8
        assert is_close(preconditioner.solve(b), before)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("ilu0", {"boost": -1}), ("ilu0", {"boost": True}), ("ic0", {"shift": "yes"})],
)
def test_bad_options(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(mg.sparse, kind)(dominant(4), **options)


def test_it_is_the_same_operator_wherever_it_is_applied(lazy):
    preconditioner, r = mg.sparse.ilu0(dominant(30)), random(30)
    assert is_close(preconditioner.solve(lazy.put(r)), preconditioner.solve(r))


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
def test_by_colour_is_the_factorization_in_that_order(place, dtype, kind):
    m = dominant(72, dtype, hermitian=kind == "ic0")
    own = block_diagonal(a := given(place, m), m)
    order = np.argsort(mg.to_numpy(mg.sparse.color(own)), kind="stable")
    found, own = explicit(getattr(mg.sparse, kind)(a, ordering="color")), own[order][:, order]
    expected = plain_ilu0(own.toarray(), stored(own))
    assert abs(found[np.ix_(order, order)] - expected).max() < 36 * eps(dtype) * abs(expected).max()


@pytest.mark.parametrize("kind", ["ilu0", "ic0"])
def test_by_colour_names_the_callers_row(here, kind):
    m = scipy.sparse.diags_array([1.0, 4, 1], offsets=[-1, 0, 1], shape=(9, 9), format="lil")
    m[4, 4] = 0
    with pytest.raises(np.linalg.LinAlgError) as caught:
        getattr(mg.sparse, kind)(given(here, m.tocsr()), ordering="color")
    assert caught.value.index == 4
    with pytest.raises(ValueError, match="ordering"):
        getattr(mg.sparse, kind)(given(here, m.tocsr()), ordering="random")
