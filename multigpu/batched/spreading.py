"""Running a function of a `Chunk` over a whole stack, spread by its leading axes.

One matrix is a stack with no such axes, and goes to one device.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.batched.chunk import Chunk
from multigpu.runtime.data.operands import common_dtype, is_dask
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import (
    Pieces,
    Region,
    assemble,
    bring,
    even_sizes,
    holders_of,
    regions_of,
    shape_of,
)
from multigpu.runtime.execution.executor import Executor, executor_of
from multigpu.runtime.execution.lazy import common_chunks
from multigpu.runtime.execution.plan import Chunks, Plan
from multigpu.runtime.monitoring.telemetry import Work, flops_in, named, task_name


@dataclass
class Outcome(DevicePayload):
    results: list[Array]
    report: Any

    def arrays(self) -> Iterable[Array]:
        return self.results


class Each(NamedTuple):
    """One of the results for each matrix."""

    shape: tuple[int, ...]
    real: bool = False


def over_stack(
    function: Callable[..., tuple[list[Array], Any]],
    operands: Sequence[Array],
    *options: object,
    results: Sequence[Each],
    flops: float,
    workspace: int = 0,
    executor: Executor | None = None,
) -> tuple[list[Array], list[tuple[Region, Any]]]:
    """Return the finished `results`, and each chunk's region and small report.

    `flops` is for one real matrix, and so are the further entries that it needs as `workspace`.
    """
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    operands = [x[(None,) * (len(batch) + 2 - x.ndim)] for x in operands]
    executor, dtype = executor or executor_of(*operands), common_dtype(*operands)
    stored_bytes = dtype.itemsize * sum(math.prod(each.shape) for each in results)
    dtypes = [np.finfo(dtype).dtype if each.real else dtype for each in results]

    def build(plan: Plan) -> tuple[list[Array], list[tuple[Region, Any]]]:
        chunks: Chunks = tuple((size,) for size in batch)
        if executor.as_dask and batch and any(map(is_dask, operands)):
            chunks = common_chunks(operands, (*batch, *operands[0].shape[-2:]), dtype, (-2, -1))[
                :-2
            ]
        if split := math.prod(map(len, chunks)) < len(plan.workers) and batch and all(batch):
            axis = int(np.argmax(batch))
            chunks = (
                *chunks[:axis],
                even_sizes(batch[axis], len(plan.workers)),
                *chunks[axis + 1 :],
            )
        sources, regions = [plan.source(x) for x in operands], regions_of(chunks)

        jobs, needs = [], Counter[str]()
        for i, region in enumerate(regions):
            parts = [_part_of(x.shape, region) for x in operands]
            near = [w for s, p in zip(sources, parts, strict=True) for w in holders_of(s, p)]
            near = [worker for worker in near if worker in plan.workers and not split]
            jobs.append((region, parts, near[0] if near else plan.workers[i % len(plan.workers)]))
            needs[jobs[-1][2]] += math.prod(shape_of(region)) * stored_bytes
        plan.reserve({w: need + workspace * dtype.itemsize for w, need in needs.items()})

        handles = []
        for region, parts, worker in jobs:
            pieces = [
                plan.inline(list, bring(plan, source, part, to=worker))
                for source, part in zip(sources, parts, strict=True)
            ]
            count = math.prod(shape_of(region))
            work = Work(None, flops_in(dtype, count * flops), count * stored_bytes)
            arguments = function, options, region, dtype, parts, pieces
            outcome = plan.call(_stack, *arguments, on=worker, work=work)
            handles += [
                plan.call(take, outcome, k, on=worker) for k in (None, *range(len(results)))
            ]
        step, grids = 1 + len(results), [(*chunks, *zip(each.shape)) for each in results]
        for k, own in enumerate(grids, start=1):
            handles[k::step] = plan.as_chunks(handles[k::step], own)
        stored = plan.finish(handles)
        arrays = [
            executor.array(stored[1 + k :: step], grids[k], dtypes[k]) for k in range(step - 1)
        ]
        return arrays, list(zip(regions, plan.fetch(stored[::step]), strict=True))

    return executor.run(task_name(function), build)


def _part_of(shape: tuple[int, ...], region: Region) -> Region:
    """Return what an operand that broadcasts gives to a region of the batch."""
    leading = (
        slice(0, 1) if size == 1 else span for size, span in zip(shape, region, strict=False)
    )
    return *leading, slice(0, shape[-2]), slice(0, shape[-1])


@named("stack")
def _stack(
    backend: Backend,
    function: Callable[..., tuple[list[Array], Any]],
    options: tuple[object, ...],
    region: Region,
    dtype: DType,
    parts: list[Region],
    pieces: list[list[Pieces]],
) -> Outcome:
    pairs = zip(pieces, parts, strict=True)
    operands = [assemble(backend, some, shape_of(part), dtype, True) for some, part in pairs]
    chunk = Chunk(backend, tuple(span.start for span in region), shape_of(region), dtype)
    return Outcome(*function(chunk, *options, *operands))


@named("take")
def take(backend: Backend, outcome: Outcome, index: int | None) -> Any:
    return outcome.report if index is None else outcome.results[index]
