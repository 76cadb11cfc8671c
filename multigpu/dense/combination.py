"""New matrices as sums of old ones, shifted and scaled. That also slices, joins and transposes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType, Trans
from multigpu.dense.setting import LOPSIDED, WORTH_SPREADING, Setting
from multigpu.runtime.data.regions import Pieces, Region, bring, each_piece, regions_of, shape_of
from multigpu.runtime.execution.plan import Chunks, Handle, Plan, Source
from multigpu.runtime.monitoring.telemetry import Work


class Term(NamedTuple):
    """op(array), with its corner `at` this row and column of the result, which may crop it."""

    array: Array
    scale: Any = 1.0
    """A real number, or a host array with one for each column of the result."""
    at: tuple[int, int] = (0, 0)
    trans: Trans = "N"
    band: Band = WHOLE
    """Of the result. Other entries are not read."""


class _Part(NamedTuple):
    """How a term's pieces go into one chunk, from the corner `at`."""

    at: tuple[int, int]
    scale: Any
    trans: Trans
    band: Band


Finish = Callable[[Backend, Region, Array], None]


def combine(
    on: Setting,
    shape: tuple[int, int],
    *terms: Term,
    diagonal: Any = None,
    below: int = 0,
    then: Finish | None = None,
) -> Array:
    """The sum of `terms`, and of a `diagonal` (a number or a host array) from row `below` on.

    `then` finishes each chunk in place, and is given whole columns.
    """

    def build(plan: Plan) -> Array:
        chunks, owners = _chunks(plan, on, shape, by_rows=then is None)
        sources, regions = [plan.source(term.array) for term in terms], regions_of(chunks)
        sizes = [math.prod(shape_of(region)) * on.dtype.itemsize for region in regions]
        needs = Counter[str]()
        for worker, size in zip(owners, sizes, strict=True):
            needs[worker] += size
        plan.reserve(needs, at_once=(1 + len(terms)) * max(sizes))

        handles = []
        for region, worker, size in zip(regions, owners, sizes, strict=True):
            found = [
                _part(plan, *pair, region, worker) for pair in zip(terms, sources, strict=True)
            ]
            parts, pieces = [part for part, _ in found], [some for _, some in found]
            own = diagonal[region[1]] if np.ndim(diagonal) else diagonal
            arguments = region, on.dtype, parts, pieces, own, below, then
            handles.append(plan.call(_combine, *arguments, on=worker, work=Work(bytes=2 * size)))
        return on.executor.array(plan.finish(plan.as_chunks(handles, chunks)), chunks, on.dtype)

    return on.executor.run("combine", build)


def part_of(on: Setting, a: Array, rows: slice, columns: slice) -> Array:
    return combine(
        on,
        (len(range(a.shape[0])[rows]), len(range(a.shape[1])[columns])),
        Term(a, at=(-(rows.start or 0), -(columns.start or 0))),
    )


def from_host(on: Setting, values: Array) -> Array:
    """A small array, as one of the kind that callers get."""

    def build(plan: Plan) -> Array:
        chunks = tuple(zip(values.shape))
        handle = plan.call(_upload, values, on=plan.workers[0], movable=True)
        return on.executor.array(
            plan.finish(plan.as_chunks([handle], chunks)), chunks, values.dtype
        )

    return on.executor.run("asarray", build)


def _upload(backend: Backend, values: Array) -> Array:
    return backend.asarray(values)


def _chunks(
    plan: Plan, on: Setting, shape: tuple[int, int], *, by_rows: bool
) -> tuple[Chunks, list[str]]:
    rows, columns = shape
    if not (on.executor.as_dask and rows and columns):
        return ((rows,), (columns,)), [plan.workers[0]]
    by_rows &= rows >= LOPSIDED * columns and columns <= (on.block or columns)
    by_rows &= rows * columns * on.dtype.itemsize > WORTH_SPREADING
    layout = on.columns(plan, (columns, rows) if by_rows else shape)
    chunks = (layout.widths, (columns,)) if by_rows else ((rows,), layout.widths)
    return chunks, [layout.owner(j) for j in range(layout.count)]


def _part(
    plan: Plan, term: Term, source: Source, region: Region, worker: str
) -> tuple[_Part, Handle]:
    (rows, columns), (down, across) = region, term.at
    top = max(rows.start, down, columns.start + term.band.low)
    bottom, left = min(rows.stop, columns.stop + term.band.high), max(columns.start, across)
    wanted = slice(top - down, bottom - down), slice(left - across, columns.stop - across)
    pieces = bring(plan, source, wanted if term.trans == "N" else wanted[::-1], to=worker)
    scale = (
        np.asarray(term.scale, np.float64)[columns] if np.ndim(term.scale) else float(term.scale)
    )
    band = term.band.seen_from(rows.start, columns.start)
    part = _Part((top - rows.start, left - columns.start), scale, term.trans, band)
    return part, plan.inline(list, pieces)


def _combine(
    backend: Backend,
    region: Region,
    dtype: DType,
    parts: list[_Part],
    pieces: list[list[Pieces]],
    diagonal: Any,
    below: int,
    then: Finish | None,
) -> Array:
    xp, (rows, columns) = backend.xp, region
    out = xp.zeros(shape_of(region), dtype, order="F")
    for (at, scale, trans, band), payloads in zip(parts, pieces, strict=True):
        for where, piece in each_piece(payloads):
            piece = backend.asarray(piece)
            where, piece = (where, piece) if trans == "N" else (where[::-1], piece.T)
            down, across = (
                slice(s.start + by, s.stop + by) for s, by in zip(where, at, strict=True)
            )
            backend.add(
                piece, out=out[down, across], scale=scale[across] if np.ndim(scale) else scale,
                band=band.seen_from(down.start, across.start), conjugate=trans == "C",
            )  # fmt: skip
    if diagonal is not None:
        shift = columns.start + below - rows.start
        first, stop = max(0, -shift), min(out.shape[1], len(out) - shift)
        if first < stop:
            values = np.broadcast_to(diagonal, out.shape[1])[first:stop].astype(dtype)
            index = xp.arange(first, stop)
            out[index + shift, index] += backend.asarray(values)
    if then and out.size:
        then(backend, region, out)
    return out
