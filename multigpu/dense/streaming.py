"""Updating block columns where they are, by panels that stream past them.

An update queues its work and returns without waiting, so the next panel travels meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from multigpu.backend.protocol import Backend
from multigpu.dense.columns import Column, Panel, Shard
from multigpu.errors import SingularMatrixError
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.runtime.monitoring.telemetry import Work

STEPS_AHEAD = 2
"""How many steps' updates a worker may have queued. Each keeps a panel in memory."""

Apply = Callable[[Backend, Column, Column], None]
"""Applies a panel to a column, in place."""


class Step(NamedTuple):
    panel: Callable[[list[Handle]], Handle]
    """Plans the task that makes the panel, which must not start before the given ones end."""
    apply: Apply
    work: Callable[[list[int]], Work]
    """For these columns."""


def stream(
    plan: Plan, shards: dict[str, Handle], shares: Mapping[str, list[int]], steps: Sequence[Step]
) -> dict[str, Handle]:
    """The shards, newly loaded with the columns `shares`, once every step has been applied."""
    gates: list[list[Handle]] = [[]] * STEPS_AHEAD
    for k, step in enumerate(steps):
        panel = step.panel(gates[k])
        shards = {
            worker: plan.call(
                update, step.apply, k + 1, shard, shares[worker], panel,
                on=worker, work=step.work(shares[worker]), priority=-k,
            )
            for worker, shard in shards.items()
        }  # fmt: skip
        if len(gates) < len(steps):
            gates.append(gate_after(plan, shards))
    return shards


def gate_after(plan: Plan, shards: Mapping[str, Handle]) -> list[Handle]:
    """Results of no size, for other tasks to wait on. Else Dask would make every panel at once."""
    return [plan.call(_gate, shard, on=worker, priority=1) for worker, shard in shards.items()]


def _gate(backend: Backend, shard: Shard) -> None:
    return None


def lend(
    backend: Backend, column: Column, top: int, bottom: int | None, solving: bool, gate: object
) -> Panel:
    """A stored column under a transient key. Dask would keep copies of its own key, or move it."""
    if solving and column.zero_pivot is not None:
        raise SingularMatrixError(column.zero_pivot)
    return Panel(column, top, bottom)


def update(
    backend: Backend, apply: Apply, step: int, shard: Shard, indices: list[int], panel: Panel
) -> Shard:
    backlog = list(shard.backlog)
    while len(backlog) >= STEPS_AHEAD:
        for mark in backlog.pop(0):
            mark.wait()
    columns = {j: shard.take(j, step - 1) for j in indices}
    for turn, column in enumerate(columns.values()):
        after, uses = (column.ready, panel.column.ready), (column, panel)
        with backend.lane(turn, after=after, uses=uses) as column.ready:
            apply(backend, panel.column, column)
        column.step = step
    return Shard(columns, [*backlog, [column.ready for column in columns.values()]])
