"""Running an iteration as one task on each worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import spans
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Chunks, Handle, Plan
from multigpu.runtime.monitoring.activity import current
from multigpu.runtime.monitoring.telemetry import flops_in, named
from multigpu.sparse.krylov.space import Space
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.block import Block, Halo
from multigpu.sparse.matrix.distributed_csr import DistributedCsr, Tally

Iteration = Callable[..., tuple[Array, Any]]
"""``(space, block, *arguments)`` gives this rank's rows of the result, and a note."""
Part = tuple[Block, Halo, Tally]
"""What a rank has of a matrix."""


@dataclass
class Outcome(DevicePayload):
    """A rank's chunk of each result, a note for the caller, and the flops that it has done."""

    chunks: list[Array]
    note: Any
    flops: float

    def arrays(self) -> Iterable[Array]:
        return self.chunks


def parts_of(plan: Plan, a: DistributedCsr) -> list[Sequence[Handle]]:
    """Return the three arguments that make up each rank's `Part`."""
    if len(a.blocks) > 1:
        # Wait for any lost block to be recomputed, since workers in the loop run nothing else.
        plan.holders([*a.blocks, *a.halos])
    return [a.blocks, a.halos, a.tallies]


def ghosts_of(backend: Backend, communicator: Communicator, part: Part, share: int) -> Ghosts:
    """`share` is the number of this rank's entries in a vector that the matrix multiplies."""
    (block, halo, tally), rank = part, communicator.rank
    counts = [n + len(block.own) * (peer == rank) for peer, n in enumerate(tally.ghosts)]
    places = {p: place for p, place in enumerate(spans(counts)) if place.start < place.stop}
    sends = {**halo.sends, **({rank: slice(0, len(block.own))} if block.own else {})}
    return Ghosts(backend, communicator, sends, places, share)


def run_ranks(
    plan: Plan,
    executor: Executor,
    homes: Sequence[str],
    function: Callable[..., Outcome],
    each: Sequence[Sequence[Handle]],
    results: Sequence[tuple[Chunks, DType]],
) -> tuple[list[Array], Any]:
    """Call ``function(backend, communicator, *own)`` on all ranks, and return rank 0's note too.

    A rank's own arguments are its item of each sequence in `each`. A result has a chunk from each
    of the first ranks.
    """
    ranks = zip(homes, *each, strict=True)
    outcomes = plan.loop(_iterate, {worker: (function, *own) for worker, *own in ranks})
    handles, counts = [], [prod(map(len, chunks)) for chunks, _ in results]
    for i, (chunks, _) in enumerate(results):
        calls = [plan.call(_x, outcomes[rank], i, on=homes[rank]) for rank in range(counts[i])]
        handles += plan.as_chunks(calls, chunks)
    *stored, summary = plan.stage([*handles, plan.call(_note, outcomes[0], on=homes[0])])
    ((note, flops),) = plan.fetch([summary])
    if operation := current.get():
        operation.planned += flops * len(homes)
    pairs = zip(spans(counts), results, strict=True)
    return [executor.array(stored[span], *result) for span, result in pairs], note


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
    """Run `iteration` on all ranks, and return its one result and rank 0's note.

    A rank's arguments are its item of each sequence in `each`, and then `options`.
    """
    function = partial(_in_space, iteration, options, shape, dtype)
    results = [(moving.chunks_of(shape, a.edges), dtype)]
    each = [*parts_of(plan, a), *each]
    (x,), note = run_ranks(plan, executor, a.homes(plan), function, each, results)
    return x, note


@named("iterate")
@np.errstate(all="ignore")
def _iterate(
    backend: Backend, communicator: Communicator, function: Callable[..., Outcome], *own: object
) -> Outcome:
    return function(backend, communicator, *own)


def _in_space(
    iteration: Iteration,
    options: object,
    shape: tuple[int, ...],
    dtype: DType,
    backend: Backend,
    communicator: Communicator,
    block: Block,
    halo: Halo,
    tally: Tally,
    *own: object,
) -> Outcome:
    block.check_finite("A")
    ghosts = ghosts_of(backend, communicator, (block, halo, tally), len(block.rows))
    space = Space(backend, block, ghosts, dtype)
    x, note = iteration(space, block, *own, options)
    return Outcome([x.reshape(len(x), *shape[1:])], note, flops_in(dtype, space.flops))


@named("x")
def _x(backend: Backend, outcome: Outcome, index: int) -> Array:
    return outcome.chunks[index]


@named("note")
def _note(backend: Backend, outcome: Outcome) -> tuple[Any, float]:
    return outcome.note, outcome.flops
