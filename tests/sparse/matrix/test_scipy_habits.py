"""What SciPy's users will write: it works, or the error says what does."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from tests.sparse.matrices import is_same

DATA, ROW, COL = [1, 2, 3, 0], [2, 0, 2, 1], [1, 3, 1, 0]
CSR = np.array([1.0, 2, 3]), np.array([0, 1, 1]), np.array([0, 2, 3])


@pytest.mark.parametrize("shape", [None, (5, 4)])
def test_triplets(place, shape):
    expected = scipy.sparse.coo_array((DATA, (ROW, COL)), shape, float)
    data, row, col = (place.put(np.array(x)) for x in (DATA, ROW, COL))
    for m in ((data, (row, col)), (data, place.put(np.array([ROW, COL]))), (DATA, [ROW, COL])):
        assert is_same(mg.sparse.asarray(m, shape=shape), expected)
    product = mg.sparse.asarray((data, (row, col)), shape=shape) @ np.ones(4)
    assert place.cluster or isinstance(product.compute(), place.xp.ndarray)


def test_triplets_that_are_few_narrow_or_in_blocks(no_cluster):
    assert is_same(mg.sparse.asarray(([], ([], [])), shape=(2, 3)), scipy.sparse.csr_array((2, 3)))
    two = mg.sparse.asarray(((1, 2), ((0, 1), (1, 0))), blocksize=2)
    assert (two.blocksize, two.to_scipy().toarray().tolist()) == ((2, 2), [[0, 1], [2, 0]])
    last = np.full(2, 255, np.uint8)
    assert mg.sparse.asarray((last, (last, last)), shape=(300, 256)).to_scipy()[255, 255] == 510


@pytest.mark.parametrize(
    ("m", "shape", "error", "message"),
    [
        ((DATA, (ROW, COL)), (3, 3), ValueError, r"col\[1\] is 3, .* from 0 .* below 3"),
        (([1], ([-1], [0])), None, ValueError, r"row\[0\] is -1"),
        (([1], ([0.5], [0])), None, TypeError, "row must hold integers"),
        ((DATA, (ROW, COL[:3])), None, ValueError, r"\(4,\), \(4,\) and \(3,\)"),
        (([], ([], [])), None, ValueError, "give shape="),
        ((DATA, (ROW, COL)), 4, ValueError, "shape must be two integers"),
        ((DATA, (ROW, COL)), (4, -4), ValueError, "shape must be two integers"),
        (np.eye(2), (3, 3), ValueError, "only for triplets"),
        (CSR, (2, 2), TypeError, "csr_array, csc_array"),
        (([1, 2], [0, 1], [0, 1, 2]), None, TypeError, "csr_array, csc_array"),
        ((np.ones((1, 2, 2)), [0], [0, 1]), None, TypeError, "bsr_array"),
        ((np.ones((2, 2)), [0, 1]), (2, 2), TypeError, "dia_array"),
        ((DATA, ROW, COL), (3, 4), TypeError, r"\(data, \(row, col\)\)"),
    ],
)
def test_other_tuples_are_refused(no_cluster, m, shape, error, message):
    with pytest.raises(error, match=message):
        mg.sparse.asarray(m, shape=shape)


@pytest.mark.filterwarnings("error")
def test_a_tuple_that_is_a_dense_array_stays_one(no_cluster):
    for m in (((1, 0), (0, 1), (2, 2)), ([1, 2], [3, 4]), (1.5, 2.5), list(CSR)):
        assert mg.sparse.asarray(m).to_scipy().sum() == np.sum(m)
    for m, shape in ((CSR, (3, 3)), ((DATA, ROW, COL), (3, 4)), ((3, 4), (2, 1))):
        with pytest.warns(UserWarning, match="read as a dense array"):
            assert mg.sparse.asarray(m).shape == shape


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("cg", r'mg.sparse.solve\(A, b, method="cg"\)'),
        ("gmres", 'method="gmres"'),
        ("bicgstab", 'method="bicgstab"'),
        ("spsolve", "mg.sparse.solve"),
        ("csr_array", "mg.sparse.asarray"),
        ("nothing", "no attribute 'nothing'$"),
    ],
)
def test_scipys_names_point_to_ours(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(mg.sparse, name)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, mg.sparse.asarray])
def test_dense_functions_point_to_sparse_ones(no_cluster, kind):
    a, b = kind(np.eye(2)), np.ones(2)
    for call, advice in (
        (lambda: mg.solve(a, b), r"mg.sparse.solve.*a.toarray\(\)"),
        (lambda: mg.Cholesky(a), "mg.sparse.solve"),
        (lambda: mg.solve_triangular(a, b), "mg.sparse.TriangularSolver"),
        (lambda: mg.expm(a), "mg.sparse.expm_multiply"),
        (lambda: mg.matmul(a, b), "@"),
        (lambda: mg.asarray(a), "mg.sparse.asarray"),
        (lambda: mg.to_numpy(a), r"x.toarray\(\)"),
        (lambda: mg.sparse.solve(a, a), r"b is sparse; pass its dense form, b.toarray\(\)"),
        (lambda: mg.sparse.ic0(np.eye(2)), "mg.sparse.asarray"),
    ):
        with pytest.raises(TypeError, match=advice):
            call()


def test_the_advice_for_sparse_chunks_is_one_that_a_dask_array_can_follow(no_cluster):
    a = da.eye(2).map_blocks(scipy.sparse.csr_array, meta=scipy.sparse.csr_array((0, 0)))
    with pytest.raises(TypeError, match=r"a.map_blocks\(lambda chunk: chunk.toarray\(\)\)"):
        mg.inv(a)
