"""QR of a tall matrix on one device, at the speed of matrix products where that is safe.

With R from the Cholesky factor of A^H A, the columns of A R^-1 are orthogonal to within
cond(A)^2 epsilon. If they are roughly so, doing it again makes them so to rounding error (Yamamoto
and others, Electron. Trans. Numer. Anal. 44, 2015).
"""

from __future__ import annotations

import math

import numpy as np

from multigpu.backend.entries import conjugated, copied
from multigpu.backend.protocol import LOWER, Array, Backend
from multigpu.backend.select import to_host

_ROUGHLY = 0.25
_MOST_AMPLIFICATION = 16
"""Multiplying by R^-1 is several times faster than solving, and amplifies errors by |R^-1| |R|."""


def cholesky_qr(backend: Backend, a: Array, *, overwrite: bool) -> tuple[Array, Array] | None:
    """Return Q and R, or None if `a` is too ill-conditioned. It is then unchanged."""
    n = a.shape[1]
    with np.errstate(all="ignore"):
        if not (first := _orthogonalized(backend, a, _gram(backend, a))):
            return None
        q, r = first
        gram = _gram(backend, q)
        distance = math.sqrt(backend.sizes(gram.T - backend.xp.eye(n, dtype=r.dtype))[1].sum())
        if distance <= 8 * n**0.5 * np.finfo(a.dtype).eps:
            return q, r
        if not distance <= _ROUGHLY:
            return None
        if not (second := _orthogonalized(backend, q, gram, out=a if overwrite else None)):
            return None
    backend.gemm(1, second[1], r, 0, gram)
    return second[0], gram


def _gram(backend: Backend, a: Array) -> Array:
    gram = backend.empty(a.shape[1], a.shape[1], a.dtype)
    backend.gemm(1, a, a, 0, gram, trans_a="C")
    return gram


def _orthogonalized(
    backend: Backend, a: Array, gram: Array, out: Array = None
) -> tuple[Array, Array] | None:
    """Return (A R^-1, R), or None if the Gram matrix has no Cholesky factor."""
    n, xp = len(gram), backend.xp
    if not np.isfinite(backend.sizes(gram)[0]).all() or backend.potrf(gram)() is not None:
        return None
    r = conjugated(backend, copied(backend, gram, band=LOWER).T)
    inverse = xp.eye(n, dtype=a.dtype).T
    backend.trsm(r, inverse, lower=False, right=True)
    out = backend.empty(len(a), n, a.dtype) if out is None else out
    # The residual's columns are at most epsilon times the lengths of A's, times |R^-1| |R|.
    lengths = xp.sqrt((xp.abs(r) ** 2).sum(axis=0))
    spread = ((lengths[:, None] * xp.abs(inverse)).sum(axis=0)[:, None] * xp.abs(r)).sum(axis=0)
    if to_host((spread / lengths).max()) <= _MOST_AMPLIFICATION:
        backend.gemm(1, a, inverse, 0, out)
    else:
        backend.copy(a, out=out)
        backend.trsm(r, out, lower=False, right=True)
    return out, r
