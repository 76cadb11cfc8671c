"""Rearranging compressed rows on one device, in array expressions that NumPy and CuPy share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.reducing import along, is_tiny, nearby
from multigpu.backend.select import backend_of, to_host
from multigpu.backend.sparse_protocol import MOST_ENTRIES, Csr

Blocksize = tuple[int, int]


def _xp(a: Csr) -> Any:
    return backend_of(a.data).xp


def index_type(largest: int) -> DType:
    return np.dtype(np.int32 if largest <= MOST_ENTRIES else np.int64)


def check_size(*counts: int) -> None:
    if max(counts) > MOST_ENTRIES:
        raise ValueError(
            f"one device would hold {max(counts):,} rows, columns or entries of a sparse matrix, "
            f"and the limit is {MOST_ENTRIES:,}; spread it over more workers"
        )


def on_device(backend: Backend, a: Csr) -> Csr:
    return Csr(backend.asarray(a.indptr), backend.asarray(a.indices), backend.asarray(a.data), a[3])


def on_host(a: Csr) -> Csr:
    return Csr(to_host(a.indptr), to_host(a.indices), to_host(a.data), a.width)


def identity(xp: Any, n: int, value: complex, dtype: DType) -> Csr:
    return Csr(xp.arange(n + 1, dtype="i4"), xp.arange(n, dtype="i4"), xp.full(n, value, dtype), n)


def offsets(xp: Any, counts: Array, dtype: Any) -> Array:
    out = xp.zeros(len(counts) + 1, dtype)
    out[1:] = xp.cumsum(counts, dtype=dtype)
    return out


def rows_of(a: Csr) -> Array:
    """Return each entry's row, or in BSR each block's block row."""
    xp = _xp(a)
    if xp is np or is_tiny(len(a.indptr) + len(a.data)):
        return xp.asarray(np.repeat(np.arange(len(a.indptr) - 1), np.diff(to_host(a.indptr))))
    return xp.searchsorted(a.indptr, xp.arange(len(a.data), dtype=a.indptr.dtype), "right") - 1


def cut(a: Csr, start: int, stop: int) -> Csr:
    if (start, stop) == (0, a.height):
        return a
    indptr = a.indptr[start : stop + 1]
    entries = slice(int(indptr[0]), int(indptr[-1]))
    return Csr(indptr - entries.start, a.indices[entries], a.data[entries], a.width)


def take(a: Csr, rows: Array) -> Csr:
    xp, starts = _xp(a), a.indptr[rows]
    indptr = offsets(xp, a.indptr[rows + 1] - starts, a.indptr.dtype)
    entries = xp.arange(int(indptr[-1]))
    entries += (starts - indptr[:-1])[rows_of(Csr(indptr, entries, entries, 0))]
    return Csr(indptr, a.indices[entries], a.data[entries], a.width)


def selector(xp: Any, mask: Array) -> Array:
    """Return an index that selects the entries of a vector that `mask` does.

    That is a list of places if the mask is tiny, since CuPy compiles several kernels for a mask.
    """
    if xp is np or not is_tiny(len(mask)):
        return mask
    return xp.asarray(np.flatnonzero(to_host(mask)))


def select(a: Csr, keep: Array) -> Csr:
    xp, (keep, indptr) = _xp(a), nearby(keep, a.indptr)
    before, kept = offsets(backend_of(keep).xp, keep, indptr.dtype), selector(xp, keep)
    return Csr(xp.asarray(before[indptr]), a.indices[kept], a.data[kept], a.width)


def count_below(ascending: Array, *edges: int) -> list[int]:
    """Return how many of the `ascending` numbers are less than each edge."""
    (ascending,) = nearby(ascending)
    xp = backend_of(ascending).xp
    return xp.searchsorted(ascending, xp.asarray(edges, ascending.dtype)).tolist()


def stacked(parts: Sequence[Csr], dtype: DType) -> Csr:
    """Stack the parts one above the other, in new arrays."""
    xp, width = _xp(parts[0]), parts[0].width
    starts = [0, *accumulate(len(part.data) for part in parts)]
    check_size(starts[-1], sum(part.height for part in parts))
    ends = [p.indptr[1:].astype(np.int32) + s for p, s in zip(parts, starts, strict=False)]
    return Csr(
        xp.concatenate([xp.zeros(1, np.int32), *ends]),
        xp.concatenate([part.indices.astype(index_type(width), copy=False) for part in parts]),
        xp.concatenate([part.data.astype(dtype, copy=False) for part in parts]),
        width,
    )


def abreast(parts: Sequence[Csr]) -> Csr:
    """Join parts of one height and dtype from left to right."""
    if len(parts) == 1:
        return parts[0]
    *starts, width = accumulate((part.width for part in parts), initial=0)
    shifted = [
        Csr(part.indptr, part.indices.astype(index_type(width)) + start, part.data, width)
        for part, start in zip(parts, starts, strict=True)
    ]
    tall = stacked(shifted, parts[0].dtype)
    a = take(tall, _xp(tall).arange(tall.height).reshape(len(parts), parts[0].height).T.ravel())
    return a._replace(indptr=a.indptr[:: len(parts)].copy())


def from_dense(x: Array) -> Csr:
    xp, stored = backend_of(x).xp, x != 0
    indptr = offsets(xp, along("sum", stored, 1), index_type(x.size))
    return Csr(indptr, xp.nonzero(stored)[1].astype(index_type(x.shape[1])), x[stored], x.shape[1])


def narrowed(*matrices: Csr) -> tuple[list[Csr], Callable[[Csr], Csr]]:
    """Drop the unused columns of very wide matrices, and return a function that restores them."""
    xp, width = _xp(matrices[0]), matrices[0].width
    if width <= min(4 * sum(len(a.data) for a in matrices), MOST_ENTRIES):
        return list(matrices), lambda a: a
    used = xp.unique(xp.concatenate([a.indices for a in matrices]))
    narrow = [
        Csr(a.indptr, xp.searchsorted(used, a.indices).astype(np.int32), a.data, len(used))
        for a in matrices
    ]
    return narrow, lambda a: Csr(a.indptr, used[a.indices], a.data, width)


def blocked(a: Csr, blocksize: Blocksize | None) -> Csr:
    """Convert CSR to BSR, filling out the blocks with zeros."""
    if not blocksize:
        return a
    xp, (r, c), rows = _xp(a), blocksize, rows_of(a)
    across = max(a.width // c, 1)
    keys = rows // r * across + a.indices // c
    found = xp.unique(keys)
    check_size(len(found) * r * c)
    data = xp.zeros((len(found), r, c), a.dtype)
    data[xp.searchsorted(found, keys), rows % r, a.indices % c] = a.data
    indptr = xp.searchsorted(found, xp.arange(a.height // r + 1) * across)
    return Csr(indptr.astype(np.int32), (found % across).astype(np.int32), data, a.width)


def unblocked(a: Csr) -> Csr:
    """Convert BSR to CSR, keeping every entry of every block."""
    if not a.blocksize:
        return a
    xp, (r, c) = _xp(a), a.blocksize
    block_rows = xp.arange(a.height) // r
    strips = take(a._replace(data=xp.arange(len(a.data))), block_rows)
    data = a.data[strips.data, rows_of(strips) % r]
    indices = strips.indices[:, None] * c + xp.arange(c, dtype=np.int32)
    return Csr(strips.indptr * c, indices.ravel(), data.ravel(), a.width)


def adjoint(backend: Backend, a: Csr) -> Csr:
    t = backend.sparse.transpose(a)
    return t._replace(data=t.data.conj()) if t.dtype.kind == "c" else t


def diagonal(a: Csr, first: int = 0) -> Array:
    """Return the diagonal that starts in the column `first`."""
    rows, out = rows_of(a), _xp(a).zeros(a.height, a.dtype)
    found = selector(_xp(a), (a.indices - first if first else a.indices) == rows)
    out[rows[found]] = a.data[found]
    return out
