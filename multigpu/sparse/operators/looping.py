"""Running an iteration as one task on each worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from multigpu.backend.counting import Counting
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import spans
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Chunks, Handle, Plan
from multigpu.runtime.monitoring.activity import current
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.operators.operands import Layout
from multigpu.sparse.operators.rank import Rank

Iteration = Callable[..., tuple[list[Any], Any]]
"""``(rank, *arguments)`` gives this rank's piece of each result, and a note for the caller."""


@dataclass
class _Outcome(DevicePayload):
    pieces: list[Any]
    note: Any
    flops: float

    def arrays(self) -> Iterable[Array]:
        return [x for x in self.pieces if not isinstance(x, DevicePayload)]


def run(
    plan: Plan,
    executor: Executor,
    layout: Layout,
    dtype: DType,
    iteration: Iteration,
    each: Sequence[Sequence[Handle]],
    results: Sequence[tuple[Chunks, DType] | None],
) -> tuple[list[Any], Any]:
    """Run `iteration` on all ranks, and return its results and rank 0's note.

    A rank's arguments are its item of each sequence in `each`. A result is an array with a chunk
    from each of the first ranks, or for None a list of what each rank keeps.
    """
    (*sides, homes), handles = layout, []
    ranks = zip(homes, *each, strict=True)
    outcomes = plan.loop(_iterate, {w: (iteration, sides, dtype, *own) for w, *own in ranks})
    counts = [prod(map(len, result[0])) if result else len(homes) for result in results]
    for i, result in enumerate(results):
        calls = [plan.call(_x, outcomes[rank], i, on=homes[rank]) for rank in range(counts[i])]
        handles += plan.as_chunks(calls, result[0]) if result else calls
    *stored, summary = plan.stage([*handles, plan.call(_note, outcomes[0], on=homes[0])])
    ((note, flops),) = plan.fetch([summary])
    if operation := current.get():
        operation.planned += flops * len(homes)
    pairs = zip(spans(counts), results, strict=True)
    return [executor.array(stored[at], *x) if x else stored[at] for at, x in pairs], note


@named("iterate")
@np.errstate(all="ignore")
def _iterate(
    backend: Backend,
    communicator: Communicator,
    iteration: Iteration,
    sides: Sequence[Edges],
    dtype: DType,
    *own: object,
) -> _Outcome:
    rank = Rank(Counting(backend), communicator, sides[0], sides[1], dtype)
    return _Outcome(*iteration(rank, *own), rank.counter.flops)


@named("x")
def _x(backend: Backend, outcome: _Outcome, index: int) -> Any:
    return outcome.pieces[index]


@named("note")
def _note(backend: Backend, outcome: _Outcome) -> tuple[Any, float]:
    return outcome.note, outcome.flops
