"""Copying a matrix, once, into private block columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, Band, DType
from multigpu.backend.select import to_host
from multigpu.dense.columns import Column, Shard
from multigpu.errors import not_finite
from multigpu.runtime.data.regions import Pieces, Region, bring, each_piece, holders_of, shape_of
from multigpu.runtime.execution.plan import Handle, Plan, Source
from multigpu.runtime.layout import Layout
from multigpu.runtime.monitoring.telemetry import Work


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

    def nbytes(self, layout: Layout, j: int) -> int:
        return self.dtype.itemsize * math.prod(shape_of(self.region(layout, j)))

    def column(self, backend: Backend, region: Region, payloads: list[Pieces]) -> Column:
        return checked(backend, self, *copy_column(backend, self, region, payloads))


Build = Callable[[Backend, Region, list[Pieces]], Column]


def load(
    plan: Plan,
    source: Source,
    shares: Mapping[str, list[int]],
    region_of: Callable[[int], Region],
    build: Build,
    dtype: DType,
    *,
    apart: bool = False,
    gate: Sequence[Handle] = (),
) -> dict[str, Handle]:
    """A shard for each worker, made once `gate` is done. `apart` is for when memory is short."""

    def shard(worker: str, indices: list[int], others: list[Handle]) -> Handle:
        regions = {j: region_of(j) for j in indices}
        pieces = [
            plan.inline(list, bring(plan, source, region, to=worker, apart=apart))
            for region in regions.values()
        ]
        work = Work(
            bytes=2 * dtype.itemsize * sum(math.prod(shape_of(r)) for r in regions.values())
        )
        arguments = build, regions, pieces, others, list(gate)
        return plan.call(_load, *arguments, on=worker, work=work, priority=1)

    shards = {}
    for worker, indices in shares.items():
        # A column with parts elsewhere gets its own task, which frees them as soon as they come.
        local = [j for j in indices if set(holders_of(source, region_of(j))) <= {worker}]
        local = [] if apart and len(indices) > 1 else local
        arrived = [shard(worker, [j], []) for j in indices if j not in local]
        shards[worker] = (
            arrived[0] if len(indices) == len(arrived) == 1 else shard(worker, local, arrived)
        )
    return shards


def _load(
    backend: Backend,
    build: Build,
    regions: dict[int, Region],
    pieces: list[list[Pieces]],
    others: list[Shard],
    gate: object,
) -> Shard:
    pairs = zip(regions.items(), pieces, strict=True)
    columns = {j: build(backend, region, payloads) for (j, region), payloads in pairs}
    for shard in others:
        columns.update({j: shard.take(j, 0) for j in list(shard.columns)})
    return Shard(columns)


def copy_column(
    backend: Backend, reading: Reading, region: Region, payloads: list[Pieces], spare: int = 0
) -> tuple[Column, Array]:
    """A region, with `spare` more columns left unset, and the 1-norms of its columns."""
    rows, columns = region
    width = columns.stop - columns.start
    data = backend.empty(rows.stop - rows.start, width + spare, reading.dtype)
    sums = backend.xp.zeros(width)
    for (down, across), piece in each_piece(payloads):
        band = reading.band.seen_from(rows.start + down.start, columns.start + across.start)
        backend.copy(backend.asarray(piece), out=data[down, across], band=band, sums=sums[across])
    return Column(columns.start, rows.start, data), sums


def checked(backend: Backend, reading: Reading, column: Column, sums: Array) -> Column:
    """The column with its norm, unless it holds NaN or infinity."""
    sums = to_host(sums)
    column.norm = float(sums.max(initial=0))
    if not math.isfinite(column.norm) and (found := first_not_finite(column.data, sums)):
        j, i, value = found
        raise not_finite(reading.name, value, column.top + i, column.start + j)
    return column


def first_not_finite(a: Array, sums: Array) -> tuple[int, int, Any] | None:
    """Its column, row and value, given the columns' 1-norms on the host."""
    for j in np.flatnonzero(~np.isfinite(sums)):  # finite entries can overflow a sum
        values = to_host(a[:, int(j)])
        for i in np.flatnonzero(~np.isfinite(values)):
            return int(j), int(i), values[i]
    return None
