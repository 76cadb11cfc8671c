"""Having each chunk of an array written by the worker that computes it, and then forgotten."""

from __future__ import annotations

import asyncio
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import dask
import numpy as np
from distributed import Future

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import CPU, is_cupy, to_host
from multigpu.batched.lazy import chunked_like
from multigpu.files.chunking import whole_of
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.cluster.plugin import run_task
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.data.regions import Region, regions_of, shape_of, spans
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.execution.plan import grid
from multigpu.runtime.execution.retry import run_operation
from multigpu.runtime.execution.supervisor import submitting
from multigpu.runtime.monitoring.telemetry import Label, Work, named

Notes = dict[str, Any]
"""What was found out about one chunk."""

_POLL_SECONDS = 0.02


class Target(Protocol):
    def write(self, region: Region, block: Array, notes: Notes) -> Notes:
        """Return the notes, with any of its own, once the chunk is on the disk.

        It runs on a worker, and may be repeated.
        """

    def finished(self, region: Region) -> Notes | None:
        """The notes of a chunk that an earlier run wrote."""


def _no_notes(backend: Backend, region: Region, block: Array) -> Notes:
    return {}


def _no_progress(done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Watch:
    inspect: Callable[..., Notes] = _no_notes
    """``inspect(backend, region, chunk, *chunks of the operands)``, before a chunk is written."""
    operands: Sequence[Array] = ()
    progress: Callable[[int, int], None] = _no_progress
    """Is told how many chunks are finished, at the start and as that grows, and of how many."""


UNWATCHED = Watch()


def write_blocks(x: Array, target: Target, watch: Watch = UNWATCHED) -> list[Notes]:
    """Each chunk's notes, in C order. Those that the target has already are not computed."""
    if not is_dask(x):
        return [_write(CPU, target, watch.inspect, x.dtype, whole_of(x.shape), to_host(x))]
    import dask.array as da

    executor = executor_of(x)
    operands = [chunked_like(executor, operand, x.chunks) for operand in watch.operands]
    edges = list(map(spans, x.chunks))
    task = partial(_write_chunk, Label.lazy("save"), target, watch.inspect, x.dtype, edges)
    ones, name = tuple((1,) * count for count in x.numblocks), f"save-{uuid.uuid4().hex}"
    meta = np.empty((0,) * x.ndim)
    written = da.map_blocks(task, x, *operands, chunks=ones, meta=meta, name=name)

    places = zip(grid(x.chunks), regions_of(x.chunks), strict=True)
    notes: dict[Any, Any] = {(written.name, *i): target.finished(region) for i, region in places}
    keys = [key for key, found in notes.items() if found is None]
    done = len(notes) - len(keys)
    watch.progress(done, len(notes))
    # Fusing makes one task of reading, computing and writing a chunk, so none waits in memory.
    graph = written.__dask_optimize__(written.dask, keys)
    if keys and (team := current_workers(x)):
        run = partial(_run, team, graph, keys, lambda more: watch.progress(done + more, len(notes)))
        notes |= run_operation(team, "save", 0, run)
    elif keys:
        notes.update(zip(keys, dask.base.get_scheduler(collections=[x])(graph, keys), strict=True))
    return list(notes.values())


def _run(
    team: Workers, graph: object, keys: list[Any], progress: Callable[[int], None]
) -> dict[Any, Notes]:
    """The first error ends the job. A result is released at once, so it is never made again."""
    with submitting():
        pending: list[Future] = list(team.client.get(graph, keys, sync=False))
    notes: dict[Any, Notes] = {}

    async def any_over() -> None:
        while all(future.status == "pending" for future in pending):
            await asyncio.sleep(_POLL_SECONDS)

    try:
        while pending:
            team.watchdog.call(any_over)
            over = [future for future in pending if future.status != "pending"]
            for future, found in zip(over, team.watchdog.gather(over), strict=True):
                notes[future.key] = found
                future.release()
            pending = [future for future in pending if future.key not in notes]
            progress(len(notes))
    finally:
        for future in pending:
            future.release()
    return notes


def _write_chunk(
    label: Label,
    target: Target,
    inspect: Callable[..., Notes],
    dtype: DType,
    edges: list[list[slice]],
    *blocks: Array,
    block_id: tuple[int, ...],
) -> Notes:
    region = tuple(axis[i] for axis, i in zip(edges, block_id, strict=True))
    work = Work(bytes=math.prod(shape_of(region)) * dtype.itemsize)
    return run_task(label, work, _write, target, inspect, dtype, region, *blocks)


@named("write")
def _write(
    backend: Backend,
    target: Target,
    inspect: Callable[..., Notes],
    dtype: DType,
    region: Region,
    block: Array,
    *operands: Array,
) -> Notes:
    block = block if is_cupy(block) else to_host(block)
    if block.shape != shape_of(region) or not np.can_cast(block.dtype, dtype):
        raise ValueError(
            f"the Dask array declares a chunk of {dtype} and shape {shape_of(region)}, but it is "
            f"{block.dtype} of shape {block.shape}; correct the dtype or chunks that it was given"
        )
    return target.write(region, block, inspect(backend, region, block, *operands))
