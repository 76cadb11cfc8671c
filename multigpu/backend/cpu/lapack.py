"""Factorizations of one panel, and the order of rows that pivots give."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.cpu.fortran import call_with_workspace
from multigpu.backend.protocol import Array
from multigpu.errors import out_of_range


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
    factor, pivots, _ = lapack.get_lapack_funcs("getrf", (a,))(a, overwrite_a=1)
    if factor is not a:
        a[...] = factor
    sizes = np.abs(factor.diagonal())  # OpenBLAS does not divide by a subnormal pivot
    if not np.isfinite(sizes).all() or ((sizes > 0) & (sizes < np.finfo(a.dtype).tiny)).any():
        raise out_of_range()
    return pivots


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
