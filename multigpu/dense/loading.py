"""Copying a matrix, once, into private block columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, Band, DType
from multigpu.backend.select import to_host
from multigpu.dense.columns import Column, Shard
from multigpu.runtime.layout import Layout
from multigpu.runtime.plan import Handle, Plan, Source
from multigpu.runtime.regions import Pieces, Region, bring, each_piece, holders_of, shape_of
from multigpu.runtime.telemetry import Work


class Reading(NamedTuple):
    """Which entries of an operand are read, and as what. `name` is for errors."""

    name: str
    band: Band
    dtype: DType

    def region(self, layout: Layout, j: int) -> Region:
        """The part of block column j that is stored: all that is read, and its diagonal block."""
        rows, columns = layout.shape[0], layout.span(j)
        top = columns.start if self.band.low >= 0 else 0
        bottom = columns.stop if self.band.high <= 0 else rows
        return slice(top, bottom), columns

    def nbytes(self, layout: Layout, indices: Sequence[int]) -> int:
        regions = [self.region(layout, j) for j in indices]
        return self.dtype.itemsize * sum(math.prod(shape_of(region)) for region in regions)


def load(plan: Plan, source: Source, layout: Layout, reading: Reading) -> dict[str, Handle]:
    """One shard for each worker, of all its columns."""
    shards = {}
    for worker in layout.workers:
        # A column with parts elsewhere gets its own task, which frees them as soon as they come.
        local, arrived = [], []
        for j in layout.columns_of(worker):
            if set(holders_of(source, reading.region(layout, j))) <= {worker}:
                local.append(j)
            else:
                arrived.append(load_columns(plan, source, layout, reading, [j], []))
        shards[worker] = load_columns(plan, source, layout, reading, local, arrived, worker)
    return shards


def load_columns(
    plan: Plan,
    source: Source,
    layout: Layout,
    reading: Reading,
    indices: list[int],
    others: list[Handle],
    worker: str | None = None,
) -> Handle:
    """A shard of the columns `indices`, and of those in the shards `others`."""
    worker = worker or layout.owner(indices[0])
    regions = {j: reading.region(layout, j) for j in indices}
    pieces = [plan.inline(list, bring(plan, source, r, to=worker)) for r in regions.values()]
    work = Work(bytes=2 * reading.nbytes(layout, indices))
    return plan.call(_load, reading, regions, pieces, others, on=worker, work=work, priority=1)


def _load(
    backend: Backend,
    reading: Reading,
    regions: dict[int, Region],
    pieces: list[list[Pieces]],
    others: list[Shard],
) -> Shard:
    copies = {
        j: copy_column(backend, reading, region, parcels)
        for (j, region), parcels in zip(regions.items(), pieces, strict=True)
    }
    columns = {j: checked(backend, reading, *copy) for j, copy in copies.items()}
    for shard in others:
        columns.update({j: shard.take(j, 0) for j in list(shard.columns)})
    return Shard(columns)


def copy_column(
    backend: Backend, reading: Reading, region: Region, parcels: list[Pieces], spare: int = 0
) -> tuple[Column, Array]:
    """A region, with `spare` more columns left unset, and the 1-norms of its columns."""
    rows, columns = region
    width = columns.stop - columns.start
    data = backend.empty(rows.stop - rows.start, width + spare, reading.dtype)
    sums = backend.xp.zeros(width)
    for (down, across), piece in each_piece(parcels):
        band = reading.band.seen_from(rows.start + down.start, columns.start + across.start)
        backend.copy(backend.asarray(piece), out=data[down, across], band=band, sums=sums[across])
    return Column(columns.start, rows.start, data), sums


def checked(backend: Backend, reading: Reading, column: Column, sums: Array) -> Column:
    """The column with its norm, unless it holds NaN or infinity."""
    sums = to_host(sums)
    column.norm = float(sums.max(initial=0))
    if not math.isfinite(column.norm):
        for j in np.flatnonzero(~np.isfinite(sums)):  # finite entries can overflow a sum
            values = to_host(column.data[:, int(j)])
            for i in np.flatnonzero(~np.isfinite(values)):
                raise ValueError(
                    f"{reading.name} holds {values[i]} at row {column.top + i}, "
                    f"column {column.start + j}; replace NaN and infinity with numbers"
                )
    return column
