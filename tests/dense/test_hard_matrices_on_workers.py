"""Graded, clustered and public matrices through the distributed routines, in ragged chunks."""

import numpy as np
import pytest
import scipy.io

import multigpu as mg
from tests.support import adjoint, is_near, is_orthonormal, spectra, wide, with_eigenvalues


@pytest.mark.parametrize("name", ["graded", "clustered", "bcsstk03"])
def test_qr_eigh_and_svd(cluster, public_matrix, name):
    if name in ("graded", "clustered"):
        matrix = with_eigenvalues(spectra(21, complex)[name] * (-1) ** np.arange(21), complex)
    else:
        matrix = scipy.io.mmread(public_matrix(name), spmatrix=False).toarray()
    a, block = mg.asarray(matrix, chunks=len(matrix) // 2 - 1), len(matrix) // 3 + 1

    q, r = map(wide, mg.qr(a, block=block))
    w, v = map(wide, mg.eigh(a, block=block))
    u, s, vh = map(wide, mg.svd(a, block=block))
    assert all(map(is_orthonormal, (q, v, u, vh)))
    for rebuilt in (q @ r, v * w @ adjoint(v), u * s @ vh):
        assert is_near(rebuilt, matrix, float)
