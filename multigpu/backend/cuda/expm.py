"""Batched matrix exponentials: fused kernels for small matrices, batched cuBLAS for the rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import cupy
import numpy as np

from multigpu.backend import careful_expm, taylor
from multigpu.backend.cuda import blas, programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.flags import Flags
from multigpu.backend.protocol import Array

_SLICE_BYTES = 2**28
"""The workspace is eight times a slice."""


def expm(a: Array, handles: Callable[[str], int], *, tensor: bool) -> Array:
    count, n, _ = a.shape
    out, fast = cupy.empty(a.shape, a.dtype), partial(expm, handles=handles, tensor=tensor)
    if fused := programs.expm(n, a.dtype, tensor=tensor):
        program, per_block = fused
        grid, flags = (-(-count // per_block),), Flags(count)
        kernel(program, "expm")(
            grid, (program.macro("THREADS"),), (a, out, count, n, flags.address)
        )
        if flags.verdict():
            careful_expm.redo(cupy, fast, a, out, flags.raised())
        return out
    step = max(1, _SLICE_BYTES // (n * n * a.itemsize))
    for start in range(0, count, step):
        these = a[start : start + step], out[start : start + step]
        if (unstable := _by_products(handles("blas"), *these)).size:
            careful_expm.redo(cupy, fast, *these, cupy.asarray(unstable))
    return out


def _step(name: str, stack: Array, *arguments: object) -> None:
    rows = len(stack) * stack.shape[1]
    kernel(programs.expm_steps(stack.dtype), name)((-(-rows // 8),), (256,), arguments)


def _powers(handle: int, a: Array, powers: Array) -> Array:
    """Fill in A^2 to A^4. Returns the squared norms of A and of A^4, on the host."""
    for k in range(3):
        blas.product(handle, powers[k - 1] if k else a, a, powers[k])
    norms = cupy.empty((2, *a.shape[:2]), np.finfo(a.dtype).dtype)
    for k, stack in enumerate((a, powers[2])):
        _step("row_norms", a, stack, *a.shape[:2], norms[k])
    return norms.sum(axis=2).get()


def _by_products(handle: int, a: Array, out: Array) -> Array:
    """Returns the indices of the matrices that must be done again."""
    (count, n, _), real = a.shape, np.finfo(a.dtype).dtype
    powers = cupy.empty((3, *a.shape), a.dtype)
    own_norms, norms = _powers(handle, a, powers)
    excess, undefined = np.zeros(count, np.int64), np.empty(0, np.int64)
    if (overflowed := ~np.isfinite(norms)).any():
        # Shrink those matrices until their fourth powers have a norm, and set aside NaN and inf.
        largest = abs(a.reshape(count, -1).view(real)).max(axis=1).get()
        excess += overflowed * taylor.excess_exponent(largest, n)
        undefined = np.flatnonzero(~np.isfinite(largest))
        a = a * cupy.asarray(np.ldexp(real.type(1), -excess))[:, None, None]
        a[cupy.asarray(undefined)] = 0
        _, norms = _powers(handle, a, powers)

    halvings = taylor.halvings_for(norms, taylor.polynomial(a.dtype).radius)
    degree = taylor.least_degree(norms.max(), a.dtype)
    squarings = excess + halvings
    tables = np.stack([np.argsort(-squarings, kind="stable"), halvings, squarings])
    order, halvings_there, squarings_there = cupy.asarray(tables.astype(np.int64))

    # F = exp(X) - I by Horner's rule in X^4
    terms = cupy.empty((1 + degree // 4, *a.shape), a.dtype)
    _step("horner_terms", a, a, powers, count, n, order, halvings_there, degree, terms)
    for q in range(degree // 4, 1, -1):
        blas.product(handle, terms[q], terms[0], terms[q - 1], add=True)

    f, held = (terms[1], powers[0]), cupy.ones((count, n), real)
    most = int(squarings.max())
    watched = (
        most >= taylor.WATCHED_SQUARINGS or not own_norms.max() < (2 * taylor.WATCHED_ENTRY) ** 2
    )
    sizes = cupy.full((most + 1, count), np.nan) if watched else None
    for done in range(most + 1):
        if sizes is not None:
            live = int((squarings >= done).sum())
            sums = cupy.empty((live, n), real)
            _step("mirror_sums", f[0][:live], f[done % 2], held, live, n, sums)
            sizes[done, :live] = sums.sum(axis=1)
        if done == most:
            break
        active = int((squarings > done).sum())
        now, following, whole = f[done % 2][:active], f[1 - done % 2][:active], powers[1][:active]
        _step("before_squaring", now, now, held, active, n, whole, following)
        blas.product(handle, now, whole, following, add=True)
    _step("finish", a, *f, held, count, n, order, squarings_there, out)
    if undefined.size:
        out[cupy.asarray(undefined)] = np.nan
    if sizes is None:
        return undefined[:0]
    too_many = squarings[tables[0]] > taylor.most_squarings(a.dtype)
    return tables[0][too_many | taylor.is_unstable(sizes.get(), n)]
