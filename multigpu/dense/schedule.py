"""The right-looking loop, with look-ahead, that every blocked factorization shares.

Each step has one panel task, which brings column k up to date and factors it on an urgent lane,
and one update task for each worker, which queues the previous panel's work on its other columns
and returns without waiting. The device's queue then hides the scheduler, and the panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from multigpu.backend.protocol import Array, Backend, Band, DType
from multigpu.dense.columns import Column, Panel, Shard, check_stamp
from multigpu.dense.loading import Reading, checked, copy_column, load
from multigpu.runtime.immediate import HERE, ImmediatePlan
from multigpu.runtime.layout import Layout
from multigpu.runtime.operands import is_dask
from multigpu.runtime.plan import Handle, Plan, Source
from multigpu.runtime.regions import Pieces
from multigpu.runtime.telemetry import Work

STEPS_AHEAD = 2
"""How many steps' updates a worker may have queued. Each keeps a panel in memory."""


class Method(NamedTuple):
    """What sets one factorization apart. The flop counts are for real arithmetic."""

    name: str
    reads: Band
    factor_panel: Callable[[Backend, Column], None]
    apply_panel: Callable[[Backend, Column, Column], None]
    factor_flops: Callable[[int, slice], float]
    """From the matrix's rows and the panel's span."""
    apply_flops: Callable[[int, slice, slice], float]
    """From the matrix's rows, the panel's span and the column's."""
    blocked_from: int
    """On a GPU in this process, cuSOLVER alone is faster below this order."""


def factorize(
    plan: Plan, method: Method, a: Array, dtype: DType, block: int | None
) -> tuple[Layout, list[Handle]]:
    """The factor's layout and its finished columns."""
    reading = Reading("a", method.reads, dtype)
    if isinstance(plan, ImmediatePlan) and block is None and a.size and not is_dask(a):
        worth_blocking = plan.backend_name == "cuda" and min(a.shape) >= method.blocked_from
        if a.shape[0] >= a.shape[1] and not worth_blocking:
            return _at_once(plan, method, a, reading)

    source = plan.source(a)
    layout = choose_layout(plan, source, a.shape, block)
    if not a.size:
        return layout, []
    in_flight = (STEPS_AHEAD + 1) * reading.nbytes(layout, [0]) * (layout.count > 1)
    plan.reserve(
        {w: reading.nbytes(layout, layout.columns_of(w)) + in_flight for w in layout.workers}
    )
    shards = load(plan, source, layout, reading)
    return layout, plan.finish(_steps(plan, method, layout, reading, shards))


def choose_layout(plan: Plan, source: Source, shape: tuple[int, int], block: int | None) -> Layout:
    """Dealing starts with the worker that has the first chunk, so an input in layout stays put."""
    workers = list(plan.workers)
    holder = source.blocks[0, 0][1]
    first = workers.index(holder) if holder in workers else 0
    return Layout.choose(shape, plan.backend_name, workers[first:] + workers[:first], block)


def _steps(
    plan: Plan, method: Method, layout: Layout, reading: Reading, shards: dict[str, Handle]
) -> list[Handle]:
    rows, real_flops = layout.shape[0], 4 if reading.dtype.kind == "c" else 1

    def work(step: int, columns: list[int], own_flops: float = 0) -> Work:
        previous = [layout.span(step - 1)] if step else []
        flops = sum(method.apply_flops(rows, p, layout.span(j)) for p in previous for j in columns)
        return Work(step, real_flops * (flops + own_flops), 2 * reading.nbytes(layout, columns))

    # Earlier steps first; and within one, whatever returns at once before the panel, which waits.
    def priority(step: int, rank: int) -> int:
        return -3 * step - rank

    finished, panel = [], None
    for k in range(layout.panels):
        updated = dict(shards)
        for worker in layout.workers:
            if k and (later := [j for j in layout.columns_of(worker) if j > k]):
                updated[worker] = plan.call(
                    _update, method, k, shards[worker], later, panel,
                    on=worker, work=work(k, later), priority=priority(k, 1),
                )  # fmt: skip
        owner = layout.owner(k)
        panel = plan.call(
            _panel, method, k, shards[owner], k, panel,
            on=owner, work=work(k, [k], method.factor_flops(rows, layout.span(k))),
            priority=priority(k, 2),
        )  # fmt: skip
        # Dask copies what others fetch and drops copies as it likes, so the result has its own key.
        top = reading.region(layout, k)[0].start
        finished.append(plan.call(_keep, panel, top, on=owner, work=Work(k), priority=1))
        shards = updated

    k = layout.panels
    for j in range(k, layout.count):  # a wide matrix has columns beyond its diagonal
        owner = layout.owner(j)
        last = plan.call(_panel, method, k, shards[owner], j, panel, on=owner, work=work(k, [j]))
        finished.append(plan.call(_keep, last, 0, on=owner, work=Work(k)))
    return finished


def _update(
    backend: Backend, method: Method, step: int, shard: Shard, indices: list[int], panel: Panel
) -> Shard:
    backlog = list(shard.backlog)
    while len(backlog) >= STEPS_AHEAD:
        for mark in backlog.pop(0):
            mark.wait()
    columns = {j: shard.take(j, step - 1) for j in indices}
    for turn, column in enumerate(columns.values()):
        after, uses = (column.ready, panel.column.ready), (column.data, panel)
        with backend.lane(turn, after=after, uses=uses) as column.ready:
            method.apply_panel(backend, panel.column, column)
        column.step = step
    return Shard(columns, [*backlog, [column.ready for column in columns.values()]])


def _panel(
    backend: Backend, method: Method, step: int, shard: Shard, index: int, previous: Panel | None
) -> Panel:
    column = shard.take(index, max(step - 1, 0))
    with backend.lane(None, after=[column.ready], uses=()) as column.ready:
        if previous:
            method.apply_panel(backend, previous.column, column)
        if column.rows(column.start).size:
            method.factor_panel(backend, column)
    column.ready.wait()
    return Panel(column)


def _keep(backend: Backend, panel: Panel, top: int) -> Column:
    check_stamp(panel.column.top, top)  # a panel that has travelled is not whole
    return panel.column


def _at_once(
    plan: ImmediatePlan, method: Method, a: Array, reading: Reading
) -> tuple[Layout, list[Handle]]:
    """The whole matrix as one panel, on the caller's stream: one call of LAPACK or cuSOLVER."""
    plan.reserve({HERE: a.size * reading.dtype.itemsize})
    backend = plan.backend
    data, norm = backend.load(backend.asarray(a), reading.dtype, reading.band)
    column = Column(0, 0, data)
    try:
        method.factor_panel(backend, column)
    finally:
        # Checked only now, so that the device does not wait for the host in between.
        column.norm = norm()
        if not math.isfinite(column.norm):
            whole = slice(0, a.shape[0]), slice(0, a.shape[1])
            checked(backend, reading, *copy_column(backend, reading, whole, [Pieces([(whole, a)])]))
    return Layout(a.shape, (0, a.shape[1]), (HERE,)), [column]
