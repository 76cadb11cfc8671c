"""A GPU's results do not depend on whether its arrays are tiny enough for the host to help."""

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.backend import reducing
from tests.support import random, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[0, 100, reducing.TINY], autouse=True)
def limit(request, monkeypatch, no_cluster):
    """The limit in the middle leaves some arrays of a call on the device, and fetches others."""
    monkeypatch.setattr(reducing, "TINY", request.param)


def of_stacks(put):
    a, b = put(random((9, 4, 4))), put(random((9, 4, 2)))
    definite = a @ a.swapaxes(1, 2) + put(np.eye(4))
    yield from (mg.solve(a, b), mg.cholesky(definite), mg.eigh(definite)[0], mg.svd(a)[1])
    yield from (*mg.slogdet(a), *mg.expm_frechet(a, definite))


def of_sparse(m, put):
    a, x = mg.sparse.asarray(m), put(random((30, 1)))
    for result in (a.T, a @ a, a + a.T, mg.sparse.prune(a, fraction=0.4)):
        yield result.to_scipy().toarray()
    for make in (mg.sparse.jacobi, mg.sparse.ilu0, mg.sparse.ic0):
        yield make(a).solve(x)
    yield from (mg.sparse.color(a), mg.sparse.expm_multiply(a, x), [mg.sparse.vdot(a, a)])


def agree(found, expected):
    return all(relative_error(x, y) < 1e-10 for x, y in zip(found, expected, strict=True))


def test_stacks():
    import cupy

    assert agree(of_stacks(cupy.asarray), of_stacks(np.asarray))


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_sparse_matrices(form):
    import cupy
    import cupyx.scipy.sparse

    m = scipy.sparse.diags([-1.0, 4.0, -2.0], [-1, 0, 3], (30, 30), form)
    theirs = getattr(cupyx.scipy.sparse, f"{form}_matrix")(m)
    assert agree(of_sparse(theirs, cupy.asarray), of_sparse(m, np.asarray))
