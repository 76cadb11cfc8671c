import numpy as np
import pytest
import scipy.sparse as sp

import multigpu as mg
from tests.sparse.matrices import given, read, scattered
from tests.support import check_triplets, random, with_singular_values


@pytest.mark.parametrize("shape", [(150, 90), (90, 150)])
def test_each_dtype(here, dtype, shape):
    a, rtol = scattered(shape, dtype), 1e-8 if dtype.char in "dD" else 2e-5
    check_triplets(a.toarray(), *mg.sparse.svds(given(here, a), rtol=rtol), 6, rtol)


@pytest.mark.parametrize(
    ("shape", "k", "density"),
    [
        ((90, 70), 2, 0.1),
        ((40, 900), 3, 0.002),
        ((300, 1), 1, 0.5),
        ((3, 7), 3, 1),
        ((50, 40), 2, 0),
    ],
)
def test_any_shape(place, shape, k, density):
    a = sp.csr_array(random(shape, complex) * (np.random.default_rng(1).random(shape) < density))
    check_triplets(a.toarray(), *mg.sparse.svds(given(place, a), k), k, 1e-8)


def test_a_dense_operand_with_repeated_values_and_a_low_rank(place):
    a = with_singular_values((200, 150), np.r_[3, 3, 3, 1e-5, np.zeros(146)], float)
    check_triplets(a, *mg.sparse.svds(place.put(a, (60, 80)), 6, rtol=1e-12), 6, 1e-12)


def test_a_public_matrix(here, public_matrix):
    a = read(public_matrix("ash219")).astype(float)
    check_triplets(a.toarray(), *mg.sparse.svds(given(here, a)), 6, 1e-8)


def test_too_few_steps_raise_with_the_triplets_so_far(place):
    with pytest.raises(mg.ConvergenceError, match=r"2 iterations.*raise maxiter") as caught:
        mg.sparse.svds(given(place, scattered((150, 90))), 2, maxiter=2)
    assert [x.shape for x in caught.value.result] == [(150, 2), (2,), (2, 90)]


@pytest.mark.parametrize(
    ("a", "k", "words"),
    [
        (sp.csr_array((5, 3)), 4, "k must be at most 3"),
        (np.ones((2, 5, 3)), 1, "one matrix"),
        (sp.csr_array([[1, np.inf]]), 1, "A holds inf at row 0, column 1"),
        (np.array([[1], [np.nan]]), 1, "A holds nan at row 1, column 0"),
    ],
)
def test_bad_input_is_refused(no_cluster, a, k, words):
    with pytest.raises(ValueError, match=words):
        mg.sparse.svds(a, k)


@pytest.mark.parametrize(("dtype", "n", "rtol"), [("d", 30000, 1e-8), ("f", 1000, 1e-5)])
def test_one_value_above_a_flat_bulk(here, dtype, n, rtol):
    bulk = 1 + 0.05 * np.random.default_rng(0).random(n)
    a = sp.diags_array(np.r_[4, bulk].astype(dtype), format="csr")
    np.testing.assert_allclose(
        mg.to_numpy(mg.sparse.svds(given(here, a), 1, rtol=rtol)[1]), 4, rtol=rtol
    )
