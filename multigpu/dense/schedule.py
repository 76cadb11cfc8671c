"""The right-looking loop, with look-ahead, that every blocked factorization shares.

Each step has one panel task, which brings column k up to date and factors it on an urgent lane,
and one update task for each worker, which queues the previous panel's work on its other columns
and returns without waiting. The device's queue then hides the scheduler, and the panel.

A matrix beyond the devices' memory is taken in rounds of columns. Each round is loaded, brought up
to date by the earlier panels, and factored by that loop; so columns spill only when finished.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from multigpu.backend.protocol import Array, Backend, Band
from multigpu.dense.columns import Column, Panel, Shard, check_stamp
from multigpu.dense.loading import Reading, load
from multigpu.dense.setting import Setting
from multigpu.dense.streaming import STEPS_AHEAD, Apply, Step, lend, stream, update
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.data.regions import Pieces
from multigpu.runtime.execution.immediate import HERE, ImmediatePlan
from multigpu.runtime.execution.plan import Handle, Plan, Source
from multigpu.runtime.layout import TAIL, Layout
from multigpu.runtime.monitoring.telemetry import Work, flops_in


class Method(NamedTuple):
    """What sets one factorization apart. The flop counts are for real arithmetic."""

    name: str
    reads: Band
    factor_panel: Callable[[Backend, Column], None]
    apply_panel: Apply
    factor_flops: Callable[[int, slice], float]
    """From the matrix's rows and the panel's span."""
    apply_flops: Callable[[int, slice, slice], float]
    """From the matrix's rows, the panel's span and the column's."""
    blocked_from: int | None
    """On a GPU in this process, cuSOLVER alone is faster below this order. None if a panel must
    never be wider than a block."""


def factorize(
    plan: Plan, on: Setting, method: Method, a: Array, name: str
) -> tuple[Layout, list[Handle]]:
    """The factor's layout and its finished columns."""
    reading, direct = Reading(name, method.reads, on.dtype), method.blocked_from
    if direct and isinstance(plan, ImmediatePlan) and not on.block and a.size and not is_dask(a):
        worth_blocking = plan.backend_name == "cuda" and min(a.shape) >= direct
        if a.shape[0] >= a.shape[1] and not worth_blocking:
            return _at_once(plan, method, a, reading)

    source = plan.source(a)
    layout = choose_layout(plan, source, a.shape, on.block, wide_tail=bool(direct))
    if not a.size:
        return layout, []
    nbytes, region_of = partial(reading.nbytes, layout), partial(reading.region, layout)
    in_flight = (STEPS_AHEAD + 1) * nbytes(0) * (layout.count > 1)
    roomy = plan.reserve(layout.needs(nbytes, in_flight), at_once=in_flight + nbytes(0))

    def work(step: int, columns: list[int], applies: bool = True, own_flops: float = 0) -> Work:
        rows, previous = layout.shape[0], [layout.span(step - 1)] if applies else []
        flops = sum(method.apply_flops(rows, p, layout.span(j)) for p in previous for j in columns)
        return Work(step, flops_in(on.dtype, flops + own_flops), 2 * sum(map(nbytes, columns)))

    def earlier(k: int) -> Step:
        lent = partial(plan.call, lend, done[k], layout.edges[k], None, False, on=layout.owner(k))
        return Step(lent, method.apply_panel, partial(work, k + 1))

    plan.draw(layout, lower=method.reads.low >= 0)
    done: list[Handle] = []
    for these in (rounds := layout.rounds(nbytes, plan.capacity)):
        shares, apart = layout.shares(these), not roomy or len(rounds) > 1
        shards = load(plan, source, shares, region_of, reading.column, on.dtype, apart=apart)
        shards = stream(
            plan, shards, shares, [earlier(k) for k in range(layout.panels)[: these.start]]
        )
        done += plan.finish(_steps(plan, method, layout, reading, these, shards, work))
    return layout, done


def choose_layout(
    plan: Plan, source: Source, shape: tuple[int, int], block: int | None, *, wide_tail: bool = True
) -> Layout:
    """Dealing starts with the worker that has the first chunk, so an input in layout stays put."""
    workers = list(plan.workers)
    holder = source.blocks[0, 0][1]
    first = workers.index(holder) if holder in workers else 0
    workers = workers[first:] + workers[:first]
    # A wide panel, and the copies of it, must be a small part of what a device stores.
    wide_tail &= 64 * shape[0] * min(shape[1], 2 * TAIL) <= plan.capacity
    return Layout.choose(shape, plan.backend_name, workers, block, wide_tail=wide_tail)


def _steps(
    plan: Plan,
    method: Method,
    layout: Layout,
    reading: Reading,
    these: range,
    shards: dict[str, Handle],
    work: Callable[..., Work],
) -> list[Handle]:
    """Factor the columns `these`, to which all panels before them have been applied."""

    # Earlier steps first; and within one, whatever returns at once before the panel, which waits.
    def priority(step: int, rank: int) -> int:
        return -3 * step - rank

    finished, panel = [], None
    for j in these:
        k, updated = (
            min(j, layout.panels),
            dict(shards),
        )  # columns beyond the diagonal are no panels
        if panel is not None and j < layout.panels:
            for worker, later in layout.shares(range(j + 1, these.stop)).items():
                updated[worker] = plan.call(
                    update, method.apply_panel, k, shards[worker], later, panel,
                    on=worker, work=work(k, later), priority=priority(k, 1),
                )  # fmt: skip
        owner = layout.owner(j)
        flops = method.factor_flops(layout.shape[0], layout.span(j)) * (j < layout.panels)
        done = plan.call(
            _panel, method, k, shards[owner], j, panel,
            on=owner, work=work(k, [j], panel is not None, flops), priority=priority(k, 2),
        )  # fmt: skip
        # Dask copies what others fetch and drops copies as it likes, so the result has its own key.
        top = reading.region(layout, j)[0].start
        finished.append(plan.call(_keep, done, top, on=owner, work=Work(k), priority=1))
        shards, panel = updated, done if j < layout.panels else panel
    return finished


def _panel(
    backend: Backend, method: Method, step: int, shard: Shard, index: int, previous: Panel | None
) -> Panel:
    column = shard.take(index, step - bool(previous))
    with backend.lane(None, after=[column.ready], uses=()) as column.ready:
        if previous:
            method.apply_panel(backend, previous.column, column)
        if column.rows(column.start).size:
            method.factor_panel(backend, column)
    column.ready.wait()
    return Panel(column, column.start)


def _keep(backend: Backend, panel: Panel, top: int) -> Column:
    check_stamp(panel.column.top, top)  # a panel that has travelled is not whole
    return panel.column


def _at_once(
    plan: ImmediatePlan, method: Method, a: Array, reading: Reading
) -> tuple[Layout, list[Handle]]:
    """The whole matrix as one panel, on the caller's stream: one call of LAPACK or cuSOLVER."""
    plan.reserve({HERE: a.size * reading.dtype.itemsize})
    flops = flops_in(reading.dtype, method.factor_flops(len(a), slice(0, a.shape[1])))
    column = plan.call(_whole, method, a, reading, on=HERE, work=Work(0, flops))
    return Layout(a.shape, (0, a.shape[1]), (HERE,)), [column]


def _whole(backend: Backend, method: Method, a: Array, reading: Reading) -> Column:
    data, norm = backend.load(backend.asarray(a), reading.dtype, reading.band)
    column = Column(0, 0, data)
    try:
        method.factor_panel(backend, column)
    finally:
        # Checked only now, so that the device does not wait for the host in between.
        column.norm = norm()
        if not math.isfinite(column.norm):
            whole = slice(0, a.shape[0]), slice(0, a.shape[1])
            reading.column(backend, whole, [Pieces([(whole, a)])])
    return column
