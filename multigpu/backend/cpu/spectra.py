"""Eigenvalues and singular values of stacks."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from multigpu.backend.protocol import Array, Svd
from multigpu.errors import not_converged


def eigh(a: Array, *, vectors: bool) -> Array:
    try:
        if not vectors:
            return np.linalg.eigvalsh(a)
        values, a[...] = np.linalg.eigh(a)
    except np.linalg.LinAlgError:
        raise not_converged("LAPACK's eigensolver") from None
    return values


def eig(a: Array, *, vectors: bool) -> tuple[Array, Array]:
    dtype = np.result_type(a.dtype, np.complex64)
    try:
        values, v = np.linalg.eig(a) if vectors else (np.linalg.eigvals(a), None)
    except np.linalg.LinAlgError:
        raise not_converged("LAPACK's eigensolver") from None
    return values.astype(dtype, copy=False), None if v is None else v.astype(dtype, copy=False)


def svd(a: Array, *, vectors: bool) -> Svd:
    try:
        if not vectors:
            return Svd(None, np.linalg.svdvals(a), None)
        return Svd(*np.linalg.svd(a, full_matrices=False))
    except np.linalg.LinAlgError:  # divide and conquer fails on rare matrices
        pass
    try:
        each = [scipy.linalg.svd(x, full_matrices=False, lapack_driver="gesvd") for x in a]
    except np.linalg.LinAlgError:
        raise not_converged("LAPACK's SVD") from None
    u, s, vh = map(np.stack, zip(*each, strict=True))
    return Svd(u, s, vh)
