"""Moving entries from any tiling to any distribution.

The two tilings cut each other into cells, each of which has one sender and one receiver. The cells
of each pair of ranks travel together, in rounds that bound the size of the buffers.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Band, DType, Trans
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import EVERY_RANK, Distribution, Tiling
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.paging import Slab

_BUFFER_BYTES = 2**29

Cell = tuple[slice, slice]
Move = tuple[Cell, int, int]
"""A cell, its sender and its receiver."""


class Tiled(Protocol):
    """A matrix to read from: a distributed one, or the chunks of an operand."""

    dtype: DType
    shape: tuple[int, int]
    streamed: bool
    """Whether a tile is computed each time that it is read after another."""

    def tiling(self) -> Tiling: ...

    def tile(self, rows: slice, columns: slice) -> Array:
        """Return part of one tile that this rank holds, on the host or on the device."""


class Term(NamedTuple):
    """op(matrix), with its corner `at` this row and column of the result, which may crop it."""

    matrix: Tiled
    scale: Any = 1.0
    """A real number, or a host array with one for each column of the result."""
    at: tuple[int, int] = (0, 0)
    trans: Trans = "N"
    band: Band = WHOLE
    """Only the entries in this band of the result are read."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.matrix.shape
        return (rows, columns) if self.trans == "N" else (columns, rows)

    def tiling(self) -> Tiling:
        return self.matrix.tiling() if self.trans == "N" else self.matrix.tiling().T

    def piece(self, cell: Cell) -> Array:
        """Return the entries for a cell of the result, transposed but not yet conjugated."""
        rows, columns = (slice(s.start - k, s.stop - k) for s, k in zip(cell, self.at, strict=True))
        if self.trans == "N":
            return self.matrix.tile(rows, columns)
        return self.matrix.tile(columns, rows).T


def pieces(term: Term, out: DistributedMatrix) -> Iterator[tuple[Cell, Array]]:
    """Yield each cell of `out` that this rank owns and the term meets, and its entries."""
    grid = out.grid
    limit = max(1, min(_BUFFER_BYTES, grid.placement.capacity // 16) // out.dtype.itemsize)
    edges, found, buffers = _meetings(term, out.distribution, grid)
    cells = _cells(term.band, edges[0], edges[1], found)
    for batch in _by_tile(term, cells) if term.matrix.streamed else [cells]:
        yield from _moved(term, out, batch, max(1, limit // buffers))
        if grid.paged or term.matrix.streamed:
            grid.progress.report()


def _by_tile(term: Term, cells: Iterable[Move]) -> list[list[Move]]:
    """Group the cells so that each rank computes one of its tiles for each group."""
    rows, columns, owners = term.tiling()
    turns, batches = np.zeros(owners.shape, int), defaultdict[int, list[Move]](list)
    for rank in np.unique(owners):
        turns.T[rank == owners.T] = np.arange(np.count_nonzero(owners == rank))
    for move in cells:
        (down, across), (top, left) = move[0], term.at
        tile = (
            bisect_right(rows, down.start - top) - 1,
            bisect_right(columns, across.start - left) - 1,
        )
        batches[turns[tile]].append(move)
    return [batch for _, batch in sorted(batches.items())]


def _moved(
    term: Term, out: DistributedMatrix, moves: Iterable[Move], each: int
) -> Iterator[tuple[Cell, Array]]:
    """`each` is the most entries that one rank sends another in a round."""
    grid, backend, filled = out.grid, out.backend, Counter[tuple[int, int]]()
    rounds = defaultdict[int, dict[tuple[int, int], list[Cell]]](lambda: defaultdict(list))
    for (rows, columns), sender, receiver in moves:
        if sender == receiver:
            yield (rows, columns), backend.asarray(term.piece((rows, columns)))
            continue
        width = max(1, each // (rows.stop - rows.start))
        for left in range(columns.start, columns.stop, width):
            cell = rows, slice(left, min(left + width, columns.stop))
            rounds[filled[sender, receiver] // each][sender, receiver].append(cell)
            filled[sender, receiver] += _size(cell)

    for _, pairs in sorted(rounds.items()):
        sends, receives, arriving = {}, {}, list[tuple[Cell, Array]]()
        for (sender, receiver), cells in pairs.items():
            buffer = backend.xp.empty(sum(map(_size, cells)), out.dtype)
            if sender == grid.rank:
                sends[receiver] = buffer
                for cell, part in _parts(buffer, cells):
                    backend.copy(backend.asarray(term.piece(cell)), out=part)
            else:
                receives[sender] = buffer
                arriving += _parts(buffer, cells)
        grid.world.exchange(sends, receives)
        yield from arriving


def in_place(grid: Grid, term: Term, distribution: Distribution) -> DistributedMatrix | None:
    """Return views of a plain term's own tiles, if every one is where the distribution wants it."""
    rows, columns, senders, receivers = _refined(term, distribution)
    if not ((senders == receivers) | (senders == EVERY_RANK)).all():
        return None
    q, p = divmod(grid.rank, distribution.rows.parts)
    down, across = distribution.rows, distribution.columns
    own_rows = [slice(*ends) for ends in pairwise(rows) if down.owner(ends[0]) == p]
    own_columns = [slice(*ends) for ends in pairwise(columns) if across.owner(ends[0]) == q]
    if not (own_rows and own_columns):
        return DistributedMatrix.empty(grid, distribution, term.matrix.dtype)
    slabs = []
    for cell in product(own_rows, own_columns):
        slab, piece = Slab(down.within(cell[0], p), across.within(cell[1], q)), term.piece(cell)
        if grid.paged and not isinstance(piece, grid.backend.xp.ndarray):
            slab.host, slab.borrowed = piece, True
        else:  # An upload at the first use would not be ordered with the other streams' reads.
            slab.device = grid.backend.asarray(piece)
        slabs.append(slab)
    cuts = (
        [0, *(down.local(span.stop, p) for span in own_rows)],
        [0, *(across.local(span.stop, q) for span in own_columns)],
    )
    return DistributedMatrix(grid, distribution, term.matrix.dtype, cuts, slabs)


def _meetings(
    term: Term, distribution: Distribution, grid: Grid
) -> tuple[Sequence[list[int]], list[Any], int]:
    """Return the cells' edges, this rank's cells, and the most buffers that any rank needs.

    A cell is its column, its row, its sender and its receiver.
    """
    if grid.size == 1:
        theirs = term.tiling()
        rows = _merged(theirs.rows, term.at[0], distribution.rows.edges)
        columns = _merged(theirs.columns, term.at[1], distribution.columns.edges)
        found = [(j, i, 0, 0) for j in range(len(columns) - 1) for i in range(len(rows) - 1)]
        return (rows, columns), found, 1
    rows, columns, senders, receivers = _refined(term, distribution)
    senders, receivers = (
        np.asarray(np.where(senders == EVERY_RANK, receivers, senders)).T,
        receivers.T,
    )
    own = (senders == grid.rank) | (receivers == grid.rank)
    found = np.stack([*own.nonzero(), senders[own], receivers[own]], axis=1).tolist()
    pairs = np.zeros((grid.size, grid.size), bool)
    pairs[senders, receivers] = senders != receivers
    return (rows, columns), found, max(1, int((pairs.sum(axis=0) + pairs.sum(axis=1)).max()))


def _cells(band: Band, rows: list[int], columns: list[int], found: list[Any]) -> Iterator[Move]:
    """Yield the cells that this rank sends or receives, column by column, cut to the band."""
    low, high = band
    for j, i, sender, receiver in found:
        top, bottom = max(rows[i], columns[j] + low), min(rows[i + 1], columns[j + 1] + high)
        left, right = max(columns[j], top - high), min(columns[j + 1], bottom - low)
        if top < bottom and left < right:
            yield (slice(top, bottom), slice(left, right)), sender, receiver


def _refined(term: Term, distribution: Distribution) -> tuple[list[int], list[int], Array, Array]:
    """Return the edges of the cells, and the sender and the receiver of each."""
    theirs, ours = term.tiling(), distribution.tiling()
    rows = _merged(theirs.rows, term.at[0], ours.rows)
    columns = _merged(theirs.columns, term.at[1], ours.columns)

    def owners(tiling: Tiling, at: tuple[int, int]) -> Array:
        down = np.searchsorted(tiling.rows, np.array(rows[:-1], int) - at[0], "right") - 1
        across = np.searchsorted(tiling.columns, np.array(columns[:-1], int) - at[1], "right") - 1
        return tiling.owners[down[:, None], across]

    return rows, columns, owners(theirs, term.at), owners(ours, (0, 0))


def _merged(theirs: Sequence[int], shift: int, ours: Sequence[int]) -> list[int]:
    first, last = max(0, shift), min(ours[-1], theirs[-1] + shift)
    return sorted(x for x in {*(edge + shift for edge in theirs), *ours} if first <= x <= last)


def _size(cell: Cell) -> int:
    return (cell[0].stop - cell[0].start) * (cell[1].stop - cell[1].start)


def _parts(buffer: Array, cells: list[Cell]) -> Iterator[tuple[Cell, Array]]:
    start = 0
    for cell in cells:
        stop = start + _size(cell)
        yield cell, buffer[start:stop].reshape(cell[1].stop - cell[1].start, -1).T
        start = stop
