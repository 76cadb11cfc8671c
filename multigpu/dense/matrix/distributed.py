"""The one form of a dense matrix that algorithms see."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise

from multigpu.backend.protocol import WHOLE, Array, Band, DType
from multigpu.dense.matrix.distribution import Axis, Distribution, Tiling
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.paging import Slab

_WIDE_SLABS = 8
"""Fewer would make larger products, but leave less to overlap with the communication."""
_SLABS_PER_DEVICE = 16


class DistributedMatrix:
    """A distribution, and this rank's tiles as a local matrix. One device is the 1 x 1 grid.

    The local matrix is cut into column-major slabs, at `row_cuts` and `column_cuts`. `local` takes
    local indices, and the other methods global ones.
    """

    streamed = False

    def __init__(
        self,
        grid: Grid,
        distribution: Distribution,
        dtype: DType,
        cuts: tuple[Sequence[int], Sequence[int]],
        slabs: list[Slab],
        plain: bool = False,
    ) -> None:
        self.plain = plain
        """Whether each slab is a contiguous block that nothing else refers to."""
        self.distribution, self.dtype, self.slabs = distribution, dtype, slabs
        self.rows, self.columns, self.shape = *distribution[:2], distribution.shape
        self.row_cuts, self.column_cuts = cuts
        self._join(grid)

    def _join(self, grid: Grid) -> None:
        self.grid, self.backend = grid, grid.backend
        self.communicator = grid.view(self.distribution.grid)
        self.q, self.p = divmod(grid.rank, self.rows.parts)
        self.own_columns = self.columns.blocks(self.q)

    @classmethod
    def empty(
        cls,
        grid: Grid,
        distribution: Distribution,
        dtype: DType | None = None,
        *,
        zeroed: bool = False,
        band: Band | None = None,
    ) -> DistributedMatrix:
        """Allocate a slab for each block column, or for each block row of a tall matrix.

        With `band` the matrix is one to be factored. Its columns are then padded for cuBLAS. Of a
        triangle only the blocks that meet it are stored, and otherwise the slabs are wider.
        """
        (rows, columns, by_rows), dtype = distribution, dtype or grid.dtype
        q, p = divmod(grid.rank, rows.parts)
        height, own = rows.local(rows.size, p), columns.blocks(q)
        row_cuts = _cuts(rows, rows.blocks(p), p) if by_rows else [0, height]
        own = own[:: blocks_per_slab(grid, distribution, dtype) if band == WHOLE else 1]
        column_cuts, slabs = _cuts(columns, own, q), []
        for top, bottom in pairwise(row_cuts):
            for block, across in zip(own, pairwise(column_cuts), strict=True):
                if band and band.low >= 0:
                    top = rows.local(block.start, p)
                if band and band.high <= 0:
                    bottom = rows.local(block.stop, p)
                slabs.append(Slab(slice(top, bottom), slice(*across), padded=bool(band)))
        for slab in () if grid.paged else slabs:
            slab.device = (grid.backend.empty if band else grid.backend.packed)(*slab.shape, dtype)
            if zeroed:
                grid.backend.zero(slab.device)
        return cls(grid, distribution, dtype, (row_cuts, column_cuts), slabs, plain=not band)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def height(self) -> int:
        """The number of local rows."""
        return self.row_cuts[-1]

    @property
    def nbytes(self) -> int:
        """The bytes that this rank stores."""
        return self.dtype.itemsize * sum(slab.shape[0] * slab.shape[1] for slab in self.slabs)

    def rank_of(self, row: int, column: int) -> int:
        return self.columns.owner(column) * self.rows.parts + self.rows.owner(row)

    def array(self, slab: Slab, *, write: bool = False) -> Array:
        return self.grid.pager.fetch(slab, self.dtype, write=write)

    def local(self, rows: slice, columns: slice, *, write: bool = False) -> Array:
        """Return a view of local entries. Across several slabs it is a copy, for reading only."""
        slab = self._slab_at(rows.start, columns.start)
        if rows.stop <= slab.rows.stop and columns.stop <= slab.columns.stop:
            if write:
                return slab.part(self.array(slab, write=True), rows, columns)
            return self.grid.pager.read(slab, rows, columns, self.dtype)
        if write:
            raise ValueError("a view for writing must lie within one slab")
        whole = Slab(rows, columns)
        out = self.backend.empty(*whole.shape, self.dtype)
        for _, down, across in self._parts(rows, columns):
            self.backend.copy(self.local(down, across), out=whole.part(out, down, across))
        return out

    def view(self, rows: slice, columns: slice, *, write: bool = False) -> Array:
        """Return those entries of a global region that this rank owns."""
        down, across = self.rows.within(rows, self.p), self.columns.within(columns, self.q)
        return self.local(down, across, write=write)

    def patch(
        self, rows: slice, columns: slice, *, replaces: bool = False
    ) -> AbstractContextManager[Array]:
        """Give a view for one change. From the host, only that part comes, and it goes back."""
        down, across = self.rows.within(rows, self.p), self.columns.within(columns, self.q)
        slab = self._slab_at(down.start, across.start)
        return self.grid.pager.patch(slab, down, across, self.dtype, replaces=replaces)

    def prefetch(self, rows: slice, columns: slice) -> None:
        """Start to bring a region that will be read next from the host, as far as there is room."""
        if self.grid.paged:
            down, across = self.rows.within(rows, self.p), self.columns.within(columns, self.q)
            all(self.grid.pager.prefetch(*part, self.dtype) for part in self._parts(down, across))

    def slabs_in(self, columns: slice) -> list[Slab]:
        parts = self._parts(slice(0, self.height), self.columns.within(columns, self.q))
        return [slab for slab, _, _ in parts]

    def tiling(self) -> Tiling:
        return self.distribution.tiling()

    def tile(self, rows: slice, columns: slice) -> Array:
        return self.view(rows, columns)

    def diagonal_blocks(self, below: int = 0) -> Iterator[tuple[slice, slice]]:
        """Yield this rank's squares along the diagonal that starts in row `below`."""
        length = min(self.shape[0] - below, self.shape[1])
        edges = {*(edge - below for edge in self.rows.edges), *self.columns.edges}
        for start, stop in pairwise(sorted(edge for edge in edges if 0 <= edge <= length)):
            if self.rank_of(start + below, start) == self.grid.rank:
                yield slice(start + below, stop + below), slice(start, stop)

    def is_stored_as(self, distribution: Distribution, dtype: DType) -> bool:
        """Whether the slabs are the chunks of a caller's array with that distribution."""
        return self.plain and self.dtype == dtype and self.distribution == distribution

    def detached(self, *, on_host: bool) -> DistributedMatrix:
        """Return the tiles without their run, to be kept for a later one."""
        kept = copy.copy(self)
        for name in ("grid", "backend", "communicator"):
            vars(kept).pop(name, None)
        kept.slabs = [slab.shared(on_host=on_host) for slab in self.slabs]
        kept.plain = False
        return kept

    def attached(self, grid: Grid) -> DistributedMatrix:
        """Return kept tiles as a matrix of this run, whose paging leaves the kept ones alone."""
        matrix = self.detached(on_host=False)
        matrix._join(grid)
        return matrix

    def _parts(self, rows: slice, columns: slice) -> Iterator[tuple[Slab, slice, slice]]:
        for slab in self.slabs:
            down, across = overlap(rows, slab.rows), overlap(columns, slab.columns)
            if down.start < down.stop and across.start < across.stop:
                yield slab, down, across

    def _slab_at(self, row: int, column: int) -> Slab:
        count = len(self.column_cuts) - 1
        i = min(bisect_right(self.row_cuts, row), len(self.row_cuts) - 1) - 1
        return self.slabs[i * count + min(bisect_right(self.column_cuts, column), count) - 1]


def blocks_per_slab(grid: Grid, distribution: Distribution, dtype: DType) -> int:
    """Count the block columns of a wide slab. All ranks get the same answer."""
    if grid.paged:
        return 1
    rows, columns, _ = distribution
    each = dtype.itemsize * rows.local(rows.size, 0) * columns.edges[1]
    slabs = _WIDE_SLABS
    if rows.parts > 1:  # Each slab then has its own messages, which cost most if the host waits.
        slabs = _WIDE_SLABS // 2 if grid.world.queues else 1
    wanted = -(-len(columns.owners) // (slabs * columns.parts))
    return max(1, min(wanted, grid.placement.capacity // (_SLABS_PER_DEVICE * each + 1)))


def overlap(one: slice, other: slice) -> slice:
    return slice(max(one.start, other.start), min(one.stop, other.stop))


def _cuts(axis: Axis, blocks: list[slice], part: int) -> list[int]:
    return [*(axis.local(block.start, part) for block in blocks), axis.local(axis.size, part)]
