"""What each worker does in a dense call: take in the chunks, run, and hand out the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import CPU
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import Sizes
from multigpu.dense.matrix.chunks import Chunked, Operand
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.paging import Slab
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.errors import overflow
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.dask_compat import making_room
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.execution.placement import Placement
from multigpu.runtime.monitoring.telemetry import named


class Output(NamedTuple):
    """What a function returns on every rank."""

    results: Sequence[Tiled | Term | np.ndarray[Any, Any] | None] = ()
    """Matrices, terms to be copied, or host vectors that are the same on every rank."""
    note: Any = None
    """A small value for the caller, taken from rank 0."""
    keep: Any = None
    """Matrices and host values, in named tuples and lists, that stay for later runs."""
    finite: str | None = None
    """If the first result may overflow, what the error then calls it."""


class Job(NamedTuple):
    function: Callable[..., Output]
    placement: Placement
    dtype: DType
    operands: Sequence[Operand]
    results: Sequence[tuple[Distribution, DType]]
    need: int
    """The bytes that each rank allocates at most."""
    buffers: int
    """The part of that which it needs beside its slabs, if it pages them."""
    crowded: bool
    """Whether what the workers store must first make room."""


@dataclass(eq=False)
class State(DevicePayload):
    """What a rank keeps between runs. It never changes, so Dask may spill it at any time."""

    value: Any

    @classmethod
    def of(cls, value: Any, *, on_host: bool) -> State:
        return cls(_mapped(value, lambda a: a.detached(on_host=on_host)))

    def slabs(self) -> list[Slab]:
        found: list[Slab] = []
        _mapped(self.value, lambda a: found.extend(a.slabs))
        return found

    def arrays(self) -> Iterable[Array]:
        return [x for slab in self.slabs() for x in (slab.device, slab.host) if x is not None]


def _mapped(value: Any, function: Callable[[DistributedMatrix], Any]) -> Any:
    if isinstance(value, DistributedMatrix):
        return function(value)
    if isinstance(value, list):
        return [_mapped(item, function) for item in value]
    if hasattr(value, "_fields"):
        return type(value)(*(_mapped(item, function) for item in value))
    return value


@dataclass(eq=False)
class Outcome(DevicePayload):
    """A rank's results until they are handed out. Dask counts their bytes only from then on."""

    chunks: list[list[Array] | None]
    note: Any
    flops: float
    paged: bool
    state: State | None

    def arrays(self) -> Iterable[Array]:
        return ()


@named("run")
def run(
    backend: Backend, communicator: Communicator, job: Job, state: State | None, *chunks: Any
) -> Outcome:
    kept = state.slabs() if state else []
    resident = sum(slab.device.nbytes for slab in kept if slab.device is not None)
    need = job.need + sum(slab.host.nbytes for slab in kept if slab.host is not None)
    room = max(0, job.placement.capacity - resident)
    budget = None
    if job.crowded:  # The ranks must agree, since paging changes the order of their collectives.
        paged, least = communicator.allreduce(np.array([int(need > room), -room]), largest=True)
        budget = int(max(-least - job.buffers, -least // 2)) if paged else None
    grid = Grid(backend, communicator, job.placement, job.dtype, budget)
    with _room_for(min(need, room)) if job.crowded else nullcontext(), closing(grid.pager):
        args = [_mapped(state.value, lambda a: a.attached(grid))] if state else []
        args += [x.opened(grid, own) for x, own in zip(job.operands, chunks, strict=True)]
        results, note, keep, finite = job.function(grid, *args)
        waiting, handed = list(results), []
        del args, results
        for distribution, dtype in job.results:
            handed.append(_chunks(grid, waiting.pop(0), distribution, dtype))
        _mapped(keep, lambda a: grid.pager.flush(a.slabs))
        state = None if keep is None else State.of(keep, on_host=grid.paged)
    overflowed = bool(finite) and not all(_is_finite(backend, x) for x in handed[0] or ())
    flops, overflows = grid.world.allreduce(np.array([grid.counter.flops, overflowed], float))
    if finite and overflows:
        raise grid.failure(overflow(finite, job.results[0][1]))
    return Outcome(handed, note, float(flops), grid.paged, state)


def _is_finite(backend: Backend, x: Array) -> bool:
    return Sizes(*(CPU if isinstance(x, np.ndarray) else backend).sizes(x)).are_finite


def _room_for(nbytes: int) -> AbstractContextManager[None]:
    try:
        return making_room(get_worker(), nbytes)
    except ValueError:  # This is no worker, so Dask stores nothing on the device.
        return nullcontext()


def _chunks(
    grid: Grid, result: Any, distribution: Distribution, dtype: DType
) -> list[Array] | None:
    if result is None:
        return None
    result = Chunked.replicated(result) if isinstance(result, np.ndarray) else result
    if not (isinstance(result, DistributedMatrix) and result.is_stored_as(distribution, dtype)):
        term = result if isinstance(result, Term) else Term(result)
        result = combine(grid, distribution, term, dtype=dtype, task="extract")
    if not grid.paged:
        return [result.array(slab) for slab in result.slabs]
    grid.pager.flush(result.slabs)
    saved = [slab.shared(on_host=True) for slab in result.slabs]
    return [np.zeros(x.shape, dtype, "F") if x.host is None else x.host for x in saved]


@named("chunk")
def hand_out(backend: Backend, outcome: Outcome, result: int, index: int, vector: bool) -> Array:
    if (chunks := outcome.chunks[result]) is None:
        return None
    chunk = backend.asarray(chunks[index])
    return chunk[:, 0] if vector else chunk


@named("report")
def report(backend: Backend, outcome: Outcome) -> tuple[Any, float, bool]:
    return outcome.note, outcome.flops, outcome.paged


@named("keep")
def keep(backend: Backend, outcome: Outcome) -> State | None:
    return outcome.state
