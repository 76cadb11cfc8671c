"""Stacks of column-major matrices: across the stack while they are small, and then one by one."""

from __future__ import annotations

import numpy as np

from multigpu.backend import columnwise
from multigpu.backend.cpu import blas, lapack
from multigpu.backend.protocol import Array, Trans

_SMALL = 16
"""Beyond this order, LAPACK's speed makes up for a call from Python for each matrix."""


def potrf(a: Array) -> Array:
    if a.shape[-1] > _SMALL:
        return np.array([-1 if (k := lapack.potrf(matrix)) is None else k for matrix in a])
    failed = np.full(len(a), -1)
    with np.errstate(all="ignore"):
        for k in range(a.shape[-1]):
            a[:, k:, k] -= (a[:, k:, :k] * a[:, k, None, :k].conj()).sum(axis=2)
            pivot = a[:, k, k].real.copy()
            failed[(failed < 0) & ~(pivot > 0)] = k
            a[:, k, k] = pivot
            a[:, k:, k] /= np.sqrt(pivot)[:, None]
    return failed


def getrf(a: Array) -> Array:
    if min(a.shape[1:]) > _SMALL:
        return np.stack([lapack.row_order(lapack.getrf(matrix), len(matrix)) for matrix in a])
    return columnwise.getrf(np, a)


def geqrf(a: Array) -> Array:
    if columnwise.suits(a, _SMALL // 2):
        return columnwise.geqrf(columnwise.Reflections(np), a)
    return np.stack([lapack.geqrf(matrix) for matrix in a])


def trsm(a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False) -> None:
    n = a.shape[-1]
    if n > _SMALL:
        for matrix, sides in zip(a, b, strict=True):
            blas.trsm(matrix, sides, lower=lower, trans=trans, unit=unit)
        return
    if trans != "N":
        a, lower = (a.conj() if trans == "C" else a).swapaxes(1, 2), not lower
    with np.errstate(all="ignore"):
        for k in range(n) if lower else reversed(range(n)):
            rest = slice(k + 1, n) if lower else slice(k)
            if not unit:
                b[:, k] /= a[:, k, k, None]
            b[:, rest] -= a[:, rest, k, None] * b[:, None, k]


@np.errstate(all="ignore")
def matmul(a: Array, b: Array) -> Array:
    return a @ b
