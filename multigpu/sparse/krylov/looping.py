"""Running an iteration as one task on each worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.runtime.monitoring.activity import current
from multigpu.runtime.monitoring.telemetry import flops_in, named
from multigpu.sparse.krylov.space import Space
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.block import Block, Halo
from multigpu.sparse.matrix.distributed_csr import DistributedCsr

Iteration = Callable[..., tuple[Array, Any]]
"""``(space, block, *arguments)`` gives this rank's rows of the result, and a note."""


@dataclass
class _Outcome(DevicePayload):
    x: Array
    note: Any
    flops: float

    def arrays(self) -> Iterable[Array]:
        return [self.x]


def run(
    plan: Plan,
    executor: Executor,
    a: DistributedCsr,
    iteration: Iteration,
    each: Sequence[Sequence[Handle]],
    options: object,
    shape: tuple[int, ...],
    dtype: DType,
) -> tuple[Array, Any]:
    """Run `iteration` on all ranks, and return the result and rank 0's note.

    A rank's arguments are its item of each sequence in `each`, and then `options`.
    """
    homes, common = a.homes(plan), (iteration, options, shape, dtype)
    if len(homes) > 1:
        # Wait for any lost block to be recomputed, since workers in the loop run nothing else.
        plan.holders([*a.blocks, *a.halos])
    ranks = zip(homes, a.blocks, a.halos, a.tallies, *each, strict=True)
    outcomes = plan.loop(_iterate, {worker: (*common, *own) for worker, *own in ranks})
    chunks, held = moving.chunks_of(shape, a.edges), list(zip(outcomes, homes, strict=True))
    results = plan.as_chunks(
        [plan.call(_x, outcome, on=worker) for outcome, worker in held], chunks
    )
    *stored, summary = plan.stage([*results, plan.call(_note, outcomes[0], on=homes[0])])
    ((note, flops),) = plan.fetch([summary])
    if operation := current.get():
        operation.planned += flops * len(homes)
    return executor.array(stored, chunks, dtype), note


@named("iterate")
@np.errstate(all="ignore")
def _iterate(
    backend: Backend,
    communicator: Communicator,
    iteration: Iteration,
    options: object,
    shape: tuple[int, ...],
    dtype: DType,
    block: Block,
    halo: Halo,
    tally: Any,
    *own: object,
) -> _Outcome:
    block.check_finite("A")
    space = Space(backend, communicator, block, halo, tally.ghosts, dtype)
    x, note = iteration(space, block, *own, options)
    return _Outcome(x.reshape(len(x), *shape[1:]), note, flops_in(dtype, space.flops))


@named("x")
def _x(backend: Backend, outcome: _Outcome) -> Array:
    return outcome.x


@named("note")
def _note(backend: Backend, outcome: _Outcome) -> tuple[Any, float]:
    return outcome.note, outcome.flops
