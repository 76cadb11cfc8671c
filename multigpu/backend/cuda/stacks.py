"""Stacks of column-major matrices, by the batched calls of cuSOLVER and cuBLAS."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import cupy
import numpy as np
from nvmath.bindings import cublas, cusolverDn

from multigpu.backend import columnwise
from multigpu.backend.cuda import blas, lapack, programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.reflections import reflections_for
from multigpu.backend.protocol import Array, Trans
from multigpu.backend.reducing import all_true, along, any_true, nearby

Handles = Callable[[str], int]
_AT_ONCE = 2**16 - 1
"""Some batched kernels put the batch in a grid dimension of this size."""


def _one_by_one(a: Array) -> bool:
    """The batched routines give a matrix only a small part of the GPU."""
    return min(a.shape[1:]) > max(256, 32 * len(a))


def _pointers(a: Array) -> Array:
    start, step = a.data.ptr, a.strides[0]
    if not step:
        return cupy.full(len(a), start, np.int64)
    return cupy.arange(start, start + len(a) * step, step, dtype=np.int64)


def _batches(*arrays: Array) -> Iterator[tuple[int, ...]]:
    """For each call: where it starts in each of `arrays`, and how many matrices it takes."""
    count = len(arrays[0])
    for start in range(0, count, _AT_ONCE):
        yield *(x[start:].data.ptr for x in arrays), min(_AT_ONCE, count - start)


def potrf(handles: Handles, a: Array) -> Array:
    if _one_by_one(a):
        checks = [lapack.start_potrf(handles("solver"), x)() for x in a]
        return np.array([-1 if failed is None else failed for failed in checks])
    n, info, pointers = a.shape[1], cupy.zeros(len(a), np.int32), _pointers(a)
    routine = getattr(cusolverDn, f"{blas.PREFIX[a.dtype.char]}potrf_batched")
    for matrices, status, count in _batches(pointers, info):
        routine(handles("solver"), blas.LOWER, n, matrices, n, status, count)
    # Overflow in an indefinite matrix makes a NaN pivot, which this routine may let pass.
    failed, undefined = info.get() - 1, cupy.isnan(a.diagonal(0, 1, 2))
    if not any_true(undefined):
        return failed
    undefined = undefined.get()
    return np.where((failed == -1) & undefined.any(axis=1), undefined.argmax(axis=1), failed)


def getrf(handles: Handles, a: Array) -> Array:
    count, m, n = a.shape
    if m >= n and _one_by_one(a):
        pivots = np.stack([lapack.getrf(handles, x) for x in a])
        return _orders(a, cupy.asarray(pivots + 1, np.int32))
    if m != n:  # cuBLAS takes square matrices only
        return columnwise.getrf(cupy, a)

    original, pointers = a.copy(), _pointers(a)
    pivots, info = cupy.empty((count, n), np.int32), cupy.empty(count, np.int32)
    routine = getattr(cublas, f"{blas.PREFIX[a.dtype.char]}getrf_batched")
    for matrices, swaps, status, size in _batches(pointers, pivots, info):
        routine(handles("blas"), n, matrices, n, swaps, status, size)
    order = _orders(a, pivots)
    # cuBLAS goes wrong after a pivot that is zero or has no reciprocal, and it compares complex
    # candidates by their squares.
    (sizes,), limits = nearby(abs(a.diagonal(0, 1, 2))), np.finfo(a.dtype)
    least = 4 * float(limits.tiny) if a.dtype.kind == "f" else 2.0 ** (limits.minexp // 2 + 2)
    if not all_true(trusted := (sizes > least) & (sizes < 1 / least)):
        doubtful = cupy.flatnonzero(cupy.asarray(~along("all", trusted, 1)))
        again = original[doubtful]
        order[doubtful] = columnwise.getrf(cupy, again)
        a[doubtful] = again
    return order


def geqrf(handles: Handles, a: Array) -> Array:
    # cuBLAS's batched QR squares entries without scaling them, and so overflows and underflows.
    if columnwise.suits(a, 128):
        return columnwise.geqrf(reflections_for(a), a)
    return cupy.stack([lapack.geqrf(handles("solver"), matrix) for matrix in a])


def _orders(a: Array, pivots: Array) -> Array:
    order, count = cupy.empty(a.shape[:2], np.int64), len(a)
    arguments = pivots, *a.shape, order
    kernel(programs.swaps(a.dtype), "row_orders")((-(-count // 64),), (64,), arguments)
    return order


def trsm(handles: Handles, a: Array, b: Array, lower: bool, trans: Trans, unit: bool) -> None:
    if _one_by_one(a):
        for matrix, sides in zip(a, b, strict=True):
            blas.trsm(handles("blas"), matrix, sides, lower, trans, unit, False)
        return
    _, n, k = b.shape
    options, one = blas.trsm_options(lower, trans, unit, False), blas.constant(1, b.dtype)[0]
    routine, pointers = blas.routine("trsm_batched", b.dtype), (_pointers(a), _pointers(b))
    for matrices, sides, count in _batches(*pointers):
        routine(handles("blas"), *options, n, k, one, matrices, n, sides, n, count)
