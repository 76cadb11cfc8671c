"""Moving arrays onto the workers' devices, and back."""

from __future__ import annotations

import math
import uuid
from collections import Counter
from typing import Any

import dask.base
import dask.local
import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import backend_of, is_cupy, to_host
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.dask_compat import meta_of
from multigpu.runtime.data.memory_checks import check_host_room
from multigpu.runtime.data.operands import as_operand, is_dask
from multigpu.runtime.data.regions import (
    assemble,
    bring,
    even_sizes,
    holders_of,
    regions_of,
    shape_of,
    spans,
)
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.graph import GraphPlan
from multigpu.runtime.execution.immediate import ProcessExecutor
from multigpu.runtime.execution.placement import chunk_count, place_square
from multigpu.runtime.execution.plan import CLIENT, Chunks, Plan
from multigpu.runtime.monitoring.telemetry import Work


def asarray(x: Any, *, chunks: Any = "auto") -> Array:
    """Put an array on the workers' devices, and keep it there, as a Dask array of the same dtype.

    With no cluster, the chunks stay in this process, on the device that `x` is on.

    Parameters
    ----------
    x
        A NumPy, CuPy or Dask array, a CUDA tensor, or a nested list.
    chunks
        As in `dask.array`. With "auto", a square matrix is cut into the block columns that the
        factorizations use. Any other Dask array keeps its chunks, and any other array is split
        along its first axis, into at least one chunk for each worker.
    """
    x = as_operand(x, "x", instead="put it on the workers with mg.sparse.asarray")
    team = current_workers(x)
    executor = (
        ClusterExecutor(team)
        if team
        else ProcessExecutor(backend_of(meta_of(x) if is_dask(x) else x), True)
    )
    dtype = x.dtype.newbyteorder("=")

    def build(plan: Plan) -> Array:
        source = plan.source(x)
        target, owners = _target_chunks(x, chunks, plan)
        moves, needs, same_chunks = [], Counter[str](), is_dask(x) and target == source.chunks
        for i, region in enumerate(regions_of(target)):
            shape = shape_of(region)
            holders = holders_of(source, region)
            worker = owners[i] if owners else plan.workers[i % len(plan.workers)]
            unchanged = same_chunks and CLIENT not in holders
            if unchanged and not owners and holders and holders[0] in plan.workers:
                worker = holders[0]
            if not (unchanged and holders == [worker]):
                needs[worker] += math.prod(shape) * dtype.itemsize
            moves.append((region, shape, worker, unchanged))
        if not team or plan.backend_name == "cpu":  # GPU workers spill what does not fit
            plan.reserve(needs)

        handles = []
        for region, shape, worker, unchanged in moves:
            pieces = bring(plan, source, region, to=worker, movable=True)
            work = Work(bytes=math.prod(shape) * dtype.itemsize)
            arguments = pieces, shape, dtype, unchanged
            handles.append(plan.call(assemble, *arguments, on=worker, work=work, movable=True))
        return executor.array(plan.finish(plan.as_chunks(handles, target)), target, dtype)

    return executor.run("asarray", build)


def finished(x: Array) -> Array:
    """A lazy view of finished chunks, such as a slice or a transpose, as finished chunks."""
    return asarray(x, chunks=x.chunks) if is_dask(x) and len(x.dask.layers) > 1 else x


def _target_chunks(x: Array, chunks: Any, plan: Plan) -> tuple[Chunks, list[str] | None]:
    """Return the chunks, and for a square matrix the worker of each."""
    from dask.array.core import normalize_chunks

    if not (isinstance(chunks, str) and chunks == "auto"):
        return normalize_chunks(chunks, x.shape, dtype=x.dtype), None
    if x.ndim == 2 and x.shape[0] == x.shape[1] > 0:
        placement = place_square(plan.resources, len(x), x.nbytes)
        starts = range(0, len(x), placement.block)
        widths = tuple(min(placement.block, len(x) - start) for start in starts)
        owners = [placement.workers[placement.column_owner(j)] for j in range(len(widths))]
        return ((len(x),), widths), owners
    if is_dask(x):
        return x.chunks, None
    if not x.size or not x.ndim:
        return tuple((size,) for size in x.shape), None
    first = even_sizes(len(x), chunk_count(x.nbytes, plan.backend_name, len(plan.workers)))
    return (first, *((size,) for size in x.shape[1:])), None


def to_numpy(x: Any) -> Array:
    """Any array as a NumPy array on the host.

    A Dask array is computed, and converted on the workers, so the client needs no GPU.

    Raises
    ------
    OutOfMemoryError
        Before any work, if the host has no room for the result.
    """
    x = as_operand(x, "x")
    if is_dask(x) or is_cupy(x):
        check_host_room(int(x.nbytes))
    if not is_dask(x):
        return to_host(x)
    team = current_workers(x)
    if team is None:
        return _computed_here(x)
    on_host = x.map_blocks(to_host, meta=np.empty((0,) * x.ndim, x.dtype))

    def build(plan: GraphPlan) -> Array:
        out, futures, regions = (
            np.empty(x.shape, x.dtype),
            plan.persist(on_host),
            regions_of(x.chunks),
        )
        step = max(1, 2**28 // max(1, math.prod(x.chunksize) * x.dtype.itemsize))
        for start in range(0, len(futures), step):
            some = slice(start, start + step)
            for region, block in zip(regions[some], plan.fetch(futures[some]), strict=True):
                out[region] = block
        return out

    return ClusterExecutor(team).run_graph("to_numpy", build)


def _computed_here(x: Array) -> Array:
    """Copy each chunk into place as it is made. Dask's `compute` would hold them all twice."""
    out, edges = np.empty(x.shape, x.dtype), [spans(sizes) for sizes in x.chunks]
    done = np.zeros((1,) * x.ndim, bool)

    def put(chunk: Array, block_id: tuple[int, ...]) -> Array:
        out[tuple(along[i] for along, i in zip(edges, block_id, strict=True))] = to_host(chunk)
        return done

    marks = x.map_blocks(put, name=f"to_numpy-{uuid.uuid4().hex}", chunks=done.shape, meta=done)
    # Other processes would write to copies of `out`.
    marks.compute(
        scheduler="sync" if dask.base.get_scheduler() is dask.local.get_sync else "threads"
    )
    return out
