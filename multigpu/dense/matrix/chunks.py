"""A caller's array as the ranks see it: its chunks, read where they lie."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from distributed import Future, get_worker

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import CPU
from multigpu.dense.matrix.distribution import Tiling, in_strips, whole_columns
from multigpu.dense.matrix.grid import Grid
from multigpu.errors import WorkerLostError
from multigpu.runtime.dask_compat import peek
from multigpu.runtime.data.gpu_array import unwrapped
from multigpu.runtime.data.loans import Loan
from multigpu.runtime.data.recipes import LAZY, Recipe
from multigpu.runtime.data.regions import Pieces, bring
from multigpu.runtime.execution.placement import Placement
from multigpu.runtime.execution.plan import CLIENT, Handle, Plan, Source

Read = Callable[[slice, slice], Array]


class Chunked:
    """A matrix whose tiles are given by a function of their rows and columns."""

    def __init__(self, tiling: Tiling, dtype: DType, read: Read, streamed: bool = False) -> None:
        """With `streamed` a tile is computed when it is read, and only the latest is kept."""
        self.streamed = streamed
        self._tiling, self.dtype, self.shape, self.tile = tiling, dtype, tiling.shape, read

    @classmethod
    def replicated(cls, x: Array) -> Chunked:
        """Wrap a vector or a matrix that is the same on every rank."""
        x = x[:, None] if x.ndim == 1 else x
        return cls(Tiling.everywhere(x.shape), x.dtype, lambda rows, columns: x[rows, columns])

    @property
    def T(self) -> Chunked:
        def read(rows: slice, columns: slice) -> Array:
            return self.tile(columns, rows).T

        return Chunked(self._tiling.T, self.dtype, read, self.streamed)

    def tiling(self) -> Tiling:
        return self._tiling


class _Stored(NamedTuple):
    """A chunk that is not given to the task, since Dask would first bring it back to the device."""

    key: Any


class Operand(NamedTuple):
    """An operand on its way to the ranks. A vector becomes a matrix of one column."""

    tiling: Tiling
    dtype: DType
    streamed: bool = False

    def opened(self, grid: Grid, values: Sequence[Any]) -> Chunked:
        places = map(tuple, np.argwhere(self.tiling.owners == grid.rank).tolist())
        chunks = dict(zip(places, values, strict=True))
        reader = _Reader(self.tiling, chunks, CPU if grid.paged else grid.backend)
        return Chunked(self.tiling, self.dtype, reader.read, self.streamed)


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
            if holder not in (workers[rank], LAZY):
                region = slice(*tiling.rows[i : i + 2]), slice(*tiling.columns[j : j + 2])
                chunk = next(iter(bring(plan, source, region[:ndim], to=workers[rank])), None)
            elif by_key and isinstance(chunk, Future):
                chunk = _Stored(chunk.key)
            values[rank].append(chunk)
    return values


class _Reader:
    """What it takes from a client's array goes to `backend`."""

    def __init__(self, tiling: Tiling, chunks: dict[Any, Any], backend: Backend) -> None:
        self._tiling, self._chunks, self._backend = tiling, chunks, backend
        self._latest: dict[Any, Array] = {}

    def read(self, rows: slice, columns: slice) -> Array:
        i = bisect_right(self._tiling.rows, rows.start) - 1
        j = bisect_right(self._tiling.columns, columns.start) - 1
        chunk, top, left = self._chunk(i, j), self._tiling.rows[i], self._tiling.columns[j]
        rows = slice(rows.start - top, rows.stop - top)
        columns = slice(columns.start - left, columns.stop - left)
        part = chunk[(rows, columns)[: chunk.ndim]]
        part = part.read(self._backend) if isinstance(part, Loan) else part
        return part[:, None][:, columns] if part.ndim == 1 else part

    def _chunk(self, i: int, j: int) -> Any:
        if isinstance(chunk := self._chunks[i, j], Pieces):
            ((_, chunk),) = chunk.items
        elif isinstance(chunk, Recipe):
            if (i, j) not in self._latest:
                self._latest.clear()
                self._latest[i, j] = self._checked(chunk.follow(), i, j)
            chunk = self._latest[i, j]
        elif isinstance(chunk, _Stored):
            try:
                chunk = peek(get_worker(), chunk.key)
            except KeyError:
                raise WorkerLostError(
                    "an operand has left its worker; run the operation again"
                ) from None
        return unwrapped(chunk)

    def _checked(self, chunk: Array, i: int, j: int) -> Array:
        rows, columns = self._tiling[:2]
        shape = rows[i + 1] - rows[i], columns[j + 1] - columns[j]
        if (*chunk.shape, 1)[: max(2, chunk.ndim)] != shape:
            raise ValueError(
                f"the Dask array declares a chunk of shape {shape}, but it has {chunk.shape}; "
                "correct the chunks that it was given"
            )
        return chunk
