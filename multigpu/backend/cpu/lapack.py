"""Factorizations of one panel, and the order of rows that pivots give."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.cpu import blas
from multigpu.backend.cpu.fortran import call_with_workspace
from multigpu.backend.exponents import are_tiny, divided
from multigpu.backend.protocol import Array
from multigpu.errors import out_of_range

_COPIED_BYTES = 2**26


def potrf(a: Array) -> int | None:
    factor, info = lapack.get_lapack_funcs("potrf", (a,))(a, lower=1, clean=0, overwrite_a=1)
    if factor is not a:
        a[...] = factor
    if info:
        return info - 1
    # OpenBLAS takes a NaN pivot, which overflow in an indefinite matrix makes, for a positive one.
    undefined = np.flatnonzero(np.isnan(a.diagonal()))
    return int(undefined[0]) if undefined.size else None


def getrf(a: Array) -> Array:
    """OpenBLAS skips a subnormal pivot. So it gets a copy, and a panel that has one is halved."""
    if a.nbytes <= _COPIED_BYTES or a.shape[1] == 1:
        factor, pivots, _ = lapack.get_lapack_funcs("getrf", (a,))(a)
        if not are_tiny(factor.diagonal()).any():
            if not np.isfinite(factor.diagonal()).all():
                raise out_of_range()
            a[...] = factor
            return pivots
        if a.shape[1] == 1:
            _swap(a, pivots)
            a[1:] = divided(np, a[1:], a[:1])
            return pivots
    half = a.shape[1] // 2
    left, right = a[:, :half], a[:, half:]
    _swap(right, first := getrf(left))
    blas.trsm(left[:half], right[:half], lower=True, unit=True)
    blas.gemm(-1, left[half:], right[:half], 1, right[half:])
    _swap(left[half:], second := getrf(right[half:]))
    return np.concatenate([first, half + second])


def _swap(a: Array, pivots: Array) -> None:
    order = row_order(pivots, len(a))
    moved = np.flatnonzero(order != np.arange(len(a)))
    for column in a.T:
        column[moved] = column[order[moved]]


def geqrf(a: Array) -> Array:
    tau = np.empty(min(a.shape), a.dtype)
    call_with_workspace("geqrf", a, *a.shape, a, tau)
    return tau


def row_order(pivots: Array, rows: int) -> Array:
    """Where each row comes from, once row i has been swapped with row pivots[i] for each i."""
    order = np.arange(rows, dtype=np.float64)[:, None]
    if len(pivots):
        order = lapack.dlaswp(order, pivots)
    return order[:, 0].astype(np.int64)
