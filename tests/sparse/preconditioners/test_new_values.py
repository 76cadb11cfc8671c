"""New values under a kept analysis."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import multigpu as mg
from tests.sparse.matrices import dominant, given, is_close, is_same, ours, poisson, scattered
from tests.support import random, wide

KINDS = {
    "jacobi": mg.sparse.jacobi,
    "ilu0": mg.sparse.ilu0,
    "ic0": mg.sparse.ic0,
    "ilu0 by colour": partial(mg.sparse.ilu0, ordering="color"),
    "ic0 by colour": partial(mg.sparse.ic0, ordering="color"),
    "amg": mg.sparse.amg,
    "triangle": mg.sparse.TriangularSolver,
}


@pytest.mark.parametrize("blocksize", [None, (2, 3)])
def test_an_array_takes_values_in_the_order_of_to_scipy(place, blocksize):
    a = ours(place, scattered((24, 36)), blocksize)
    before, x = a.to_scipy(), random((36,), float)
    expected = before.astype(complex)
    expected.data = values = random(before.data.shape, complex)
    b = a.with_values(values)
    assert (
        is_same(b, expected.tocsr()) and is_same(a, before.tocsr()) and b.blocksize == a.blocksize
    )
    assert is_close(b @ x, expected @ x) and is_same(b.T, expected.T.tocsr())
    with pytest.raises(ValueError, match="values must have the shape"):
        a.with_values(np.ones(a.nnz + 1))


@pytest.mark.parametrize("kind", KINDS)
def test_an_update_is_as_good_as_new(place, kind):
    m, r = poisson(20), random((400, 2), float)
    made = KINDS[kind](a := ours(place, m))
    made.solve(r)
    for shift in 1, 2:
        new = sp.csr_array(shift * m + shift**2 * sp.eye_array(400))
        made.update(a.with_values(new.data) if shift == 1 else given(place, new))
        assert is_close(made.solve(r), wide(KINDS[kind](ours(place, new)).solve(r)), 1000)


def test_an_update_reaches_the_transposes_and_may_change_the_dtype(place):
    m, b = sp.tril(dominant(30, "f"), format="csr"), random((30,), complex)
    t = mg.sparse.TriangularSolver(given(place, m))
    t.solve(b, trans="T")
    t.update(given(place, m := m * np.complex128(1 + 2j)))
    assert t.dtype == complex and is_close(m.T @ wide(t.solve(b, trans="T")), b)


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_update_changes_nothing(here, kind):
    m, r = poisson(16), random((256,), float)
    made = KINDS[kind](given(here, m))
    before, other, broken = wide(made.solve(r)), m.tolil(), m.copy()
    other[200, 3], broken.data[-3:] = 1, 0
    for new, error, words in [
        (other.tocsr(), ValueError, "another pattern than before, as row 200 shows"),
        (poisson(15), ValueError, r"shape \(256, 256\)"),
        (m * np.nan, ValueError, "nan"),
        (broken, np.linalg.LinAlgError, "255"),
    ]:
        with pytest.raises(error, match=words):
            made.update(given(here, new))
        assert is_close(made.solve(r), before)
