"""Reading a triangle, the diagonal or the pivots out of stored block columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import LOWER, STRICTLY_LOWER, UPPER, Array, Backend, DType
from multigpu.backend.select import to_host
from multigpu.dense.columns import Column, conjugate_in_place
from multigpu.runtime.execution.plan import Chunks, Handle, Plan
from multigpu.runtime.layout import Layout
from multigpu.runtime.monitoring.telemetry import Work


class Summary(NamedTuple):
    """On the host. Row i was swapped with row pivots[i]."""

    diagonal: Array
    pivots: Array
    norms: Array
    """Of the matrix: the largest 1-norm in each block column."""

    def slogdet(self) -> tuple[np.inexact[Any], np.floating[Any]]:
        """Of the diagonal, with the sign of the swaps."""
        wide = self.diagonal.astype(np.result_type(self.diagonal, np.float64))
        swaps = np.count_nonzero(self.pivots != np.arange(len(self.pivots)))
        with np.errstate(divide="ignore"):
            sign, log = (-1) ** (swaps % 2) * np.sign(wide).prod(), np.log(np.abs(wide)).sum()
        return self.diagonal.dtype.type(sign + 0), self.diagonal.real.dtype.type(log)


def summarize(plan: Plan, layout: Layout, columns: Sequence[Handle], dtype: DType) -> Summary:
    panels = columns[: layout.panels]
    located = zip(panels, plan.holders(panels), strict=True)
    parts = plan.fetch(plan.finish([plan.call(_summarize, c, on=worker) for c, worker in located]))
    nothing = Summary(np.empty(0, dtype), np.empty(0, np.int32), np.empty(0))
    return Summary(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def _summarize(backend: Backend, column: Column) -> Summary:
    diagonal = to_host(column.diagonal.diagonal()).copy()
    pivots = np.arange(len(diagonal)) if column.swaps is None else backend.pivots(column.swaps)
    return Summary(diagonal, (column.start + pivots).astype(np.int32), np.array([column.norm]))


class Triangle(NamedTuple):
    lower: bool
    unit: bool = False
    adjoint: bool = False

    def shape(self, layout: Layout) -> tuple[int, int]:
        rows, columns = layout.shape
        return (rows, min(rows, columns)) if self.lower else (min(rows, columns), columns)


def extract(
    plan: Plan,
    layout: Layout,
    columns: Sequence[Handle],
    triangle: Triangle,
    dtype: DType,
    pivots: Array | None,
    *,
    in_blocks: bool,
) -> tuple[list[Handle], Chunks]:
    """A copy of the triangle: a chunk for each block column if `in_blocks`, and else just one."""
    rows, width = triangle.shape(layout)
    columns = columns[: layout.panels] if triangle.lower else columns
    holders = plan.holders(columns)
    if in_blocks and columns:
        widths = layout.widths[: len(columns)]
        groups = [([column], holder) for column, holder in zip(columns, holders, strict=True)]
    else:
        widths, groups = (width,), [(list(columns), plan.workers[0])]

    needs = dict.fromkeys((worker for _, worker in groups), 0)
    for (_, worker), size in zip(groups, widths, strict=True):
        needs[worker] += rows * size * dtype.itemsize
    plan.reserve(needs, at_once=2 * layout.shape[0] * max(widths) * dtype.itemsize)
    handles = [
        plan.call(
            _extract, group, triangle, (rows, size), dtype, pivots,
            on=worker, work=Work(bytes=2 * rows * size * dtype.itemsize),
        )
        for (group, worker), size in zip(groups, widths, strict=True)
    ]  # fmt: skip
    chunks = (widths, (rows,)) if triangle.adjoint else ((rows,), widths)
    return plan.finish(plan.as_chunks(handles, chunks)), chunks


def _extract(
    backend: Backend,
    columns: list[Column],
    triangle: Triangle,
    shape: tuple[int, int],
    dtype: DType,
    pivots: Array | None,
) -> Array:
    xp = backend.xp
    out = xp.empty(shape, dtype, order="F")
    band = UPPER if not triangle.lower else STRICTLY_LOWER if triangle.unit else LOWER
    for column in columns:
        block = out[:, column.start - columns[0].start : column.stop - columns[0].start]
        if column.top:
            block[: column.top] = 0
        stored = column.rows(column.top, shape[0])
        backend.copy(stored, out=block[column.top :], band=band.seen_from(column.top, column.start))
        if triangle.unit:
            index = xp.arange(block.shape[1])
            block[column.start + index, index] = 1
        if pivots is not None and column.stop < len(pivots):
            # The swaps of later panels were never applied to this one.
            later = backend.swaps(pivots[column.stop :] - column.stop)
            backend.swap_rows(block[column.stop :], later)
    if triangle.adjoint:
        conjugate_in_place(backend, out)
    return out.T if triangle.adjoint else out
