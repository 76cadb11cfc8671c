"""A caller's array as the ranks see it: its chunks, read where they lie."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from distributed import Future, get_worker

from multigpu.backend.protocol import Array, DType
from multigpu.dense.matrix.distribution import Tiling, in_strips, whole_columns
from multigpu.errors import WorkerLostError
from multigpu.runtime.dask_compat import peek
from multigpu.runtime.data.regions import Pieces, bring
from multigpu.runtime.execution.placement import Placement
from multigpu.runtime.execution.plan import CLIENT, Handle, Plan, Source

Read = Callable[[slice, slice], Array]


class Chunked:
    """A matrix whose tiles are given by a function of their rows and columns."""

    def __init__(self, tiling: Tiling, dtype: DType, read: Read) -> None:
        self._tiling, self.dtype, self.shape, self.tile = tiling, dtype, tiling.shape, read

    @classmethod
    def replicated(cls, x: Array) -> Chunked:
        """Wrap a vector or a matrix that is the same on every rank."""
        x = x[:, None] if x.ndim == 1 else x
        return cls(Tiling.everywhere(x.shape), x.dtype, lambda rows, columns: x[rows, columns])

    @property
    def T(self) -> Chunked:
        return Chunked(self._tiling.T, self.dtype, lambda rows, columns: self.tile(columns, rows).T)

    def tiling(self) -> Tiling:
        return self._tiling


class _Stored(NamedTuple):
    """A chunk that is not given to the task, since Dask would first bring it back to the device."""

    key: Any


class Operand(NamedTuple):
    """An operand on its way to the ranks. A vector becomes a matrix of one column."""

    tiling: Tiling
    dtype: DType

    def opened(self, rank: int, values: Sequence[Any]) -> Chunked:
        places = map(tuple, np.argwhere(self.tiling.owners == rank).tolist())
        chunks = dict(zip(places, values, strict=True))
        return Chunked(self.tiling, self.dtype, partial(_read, self.tiling, chunks))


def tiling_of(source: Source, dtype: DType, placement: Placement) -> Tiling:
    """Chunks stay on their workers. The caller's own arrays, and other workers', are dealt out."""
    chunks, ranks = (*source.chunks, (1,))[:2], {w: i for i, w in enumerate(placement.workers)}
    holders = [holder for _, holder in source.blocks.values()]
    if holders == [CLIENT]:
        shape = chunks[0][0], chunks[1][0]
        return (in_strips(placement, shape, dtype) or whole_columns(placement, shape)).tiling()
    owners = [ranks.get(holder, i % len(ranks)) for i, holder in enumerate(holders)]
    rows, columns = (tuple(accumulate(sizes, initial=0)) for sizes in chunks)
    return Tiling(rows, columns, np.array(owners).reshape(len(rows) - 1, -1))


def deliver(
    plan: Plan, source: Source, tiling: Tiling, workers: Sequence[str], *, by_key: bool
) -> list[list[Handle]]:
    """Return each rank's chunks, in the order in which `Operand.opened` takes them."""
    values, ndim = [list[Handle]() for _ in workers], len(source.chunks)
    for i, row in enumerate(tiling.owners.tolist()):
        for j, rank in enumerate(row):
            chunk, holder = source.blocks.get((i, j)[:ndim], (None, CLIENT))
            if holder != workers[rank]:
                region = slice(*tiling.rows[i : i + 2]), slice(*tiling.columns[j : j + 2])
                chunk = next(iter(bring(plan, source, region[:ndim], to=workers[rank])), None)
            elif by_key and isinstance(chunk, Future):
                chunk = _Stored(chunk.key)
            values[rank].append(chunk)
    return values


def _read(tiling: Tiling, chunks: dict[Any, Any], rows: slice, columns: slice) -> Array:
    i = bisect_right(tiling.rows, rows.start) - 1
    j = bisect_right(tiling.columns, columns.start) - 1
    if isinstance(chunk := chunks[i, j], Pieces):
        ((_, chunk),) = chunk.items
    elif isinstance(chunk, _Stored):
        try:
            chunk = peek(get_worker(), chunk.key)
        except KeyError:
            raise WorkerLostError(
                "an operand has left its worker; run the operation again"
            ) from None
    top, left = tiling.rows[i], tiling.columns[j]
    chunk = chunk[:, None] if chunk.ndim == 1 else chunk
    return chunk[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
