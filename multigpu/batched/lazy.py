"""Applying a batched function: at once to plain arrays, and lazily to Dask's, chunk by chunk."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.batched.slab import origin_of
from multigpu.runtime.cluster.plugin import run_task
from multigpu.runtime.dask_compat import PerChunk, meta_of
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.data.regions import spans
from multigpu.runtime.execution.executor import Executor, executor_of
from multigpu.runtime.execution.immediate import local_recorder, recorded
from multigpu.runtime.execution.plan import Chunks
from multigpu.runtime.monitoring.telemetry import Label, Work


def map_batch(
    operation: str,
    function: Callable[..., Array],
    operands: Sequence[Array],
    *options: object,
    shape: tuple[int, ...],
    dtype: DType,
    whole_axes: Sequence[int],
    flops_per_entry: float,
) -> Array:
    """``function(backend, origin, *options, *operands)``, whose result has `shape` and `dtype`.

    The operands have that many axes, and broadcast along all but `whole_axes`, which no chunk
    cuts. `origin` is the index of a chunk's first entry, for errors to name global positions.
    """
    executor = executor_of(*operands)
    if executor.backend and not executor.as_dask:
        arguments = origin_of(shape), *options, *operands
        if (recorder := local_recorder.get()) is not None:
            work = Work(flops=math.prod(shape) * flops_per_entry)
            return recorded(recorder, executor.backend, operation, work, function, arguments)
        with executor.backend.task():
            return function(executor.backend, *arguments)

    chunks = common_chunks(operands, shape, dtype, whole_axes)
    aligned = [chunked_like(executor, x, chunks) for x in operands]
    return map_chunks(
        operation, function, aligned, *options,
        chunks=chunks, dtype=dtype, flops_per_entry=flops_per_entry,
    )  # fmt: skip


def map_chunks(
    operation: str,
    function: Callable[..., Array],
    aligned: Sequence[Array],
    *options: object,
    chunks: Chunks,
    dtype: DType,
    flops_per_entry: float,
) -> Array:
    """As `map_batch`, for Dask arrays that along each axis have one chunk, or one for each."""
    import dask.array as da

    edges = [spans(sizes) for sizes in chunks]
    job_at = partial(_job_at, Label.lazy(operation), edges, flops_per_entry, dtype)
    jobs = PerChunk(" ".join(x.name for x in aligned), chunks, job_at)
    task, meta = (
        partial(_run_chunk, function, options),
        executor_of(*aligned).meta(len(chunks), dtype),
    )
    return da.map_blocks(task, *aligned, jobs, chunks=chunks, meta=meta, token=operation)


def common_chunks(
    operands: Sequence[Array], shape: tuple[int, ...], dtype: DType, whole_axes: Sequence[int]
) -> Chunks:
    """The chunks of the largest Dask operand, joined along `whole_axes` without growing."""
    from dask.array.core import normalize_chunks

    whole_axes = [axis % len(shape) for axis in whole_axes]
    lazy = sorted(filter(is_dask, operands), key=lambda x: -x.size)
    cut = any(len(lazy[0].chunks[axis]) > 1 for axis in whole_axes)
    wanted: list[Any] = []
    for axis, size in enumerate(shape):
        spanning = [x.chunks[axis] for x in lazy if x.shape[axis] == size]
        if axis in whole_axes or 0 in shape:
            wanted.append((size,))
        elif cut or not spanning:
            wanted.append("auto" if whole_axes else (size,))
        else:
            wanted.append(tuple(filter(None, spanning[0])))
    largest = dtype.itemsize * max(lazy[0].size // lazy[0].npartitions, 1)
    return normalize_chunks(tuple(wanted), shape, largest if cut else None, dtype)


def chunked_like(executor: Executor, x: Array, chunks: Chunks) -> Array:
    """`x` as a Dask array of these chunks, and of one along any axis where its size differs."""
    import dask.array as da

    own = tuple(c if sum(c) == size else (size,) for c, size in zip(chunks, x.shape, strict=True))
    if is_dask(x) and not x.size:  # Dask declines to rechunk some of these
        x = np.empty_like(meta_of(x), shape=x.shape)
    if is_dask(x):
        return x.rechunk(own, method="tasks")
    # A copy, since the caller may change the array before the result is computed.
    held = to_host(x) if executor.backend is None else x
    return da.from_array(held.copy(), own, name=False, asarray=False)


def _job_at(
    label: Label,
    edges: list[list[slice]],
    flops_per_entry: float,
    dtype: DType,
    index: tuple[int, ...],
) -> Callable[..., Array]:
    """Bind a chunk's work to its task, where the scheduler reads it for the monitor."""
    region = [axis[i] for axis, i in zip(edges, index, strict=True)]
    entries = math.prod(span.stop - span.start for span in region)
    work = Work(flops=entries * flops_per_entry, bytes=entries * dtype.itemsize)
    return partial(_run_job, label, work, tuple(span.start for span in region))


def _run_chunk(function: Callable[..., Array], options: tuple[object, ...], *args: Any) -> Array:
    *operands, job = args
    return job(function, options, operands)


def _run_job(
    label: Label,
    work: Work,
    origin: tuple[int, ...],
    function: Callable[..., Array],
    options: tuple[object, ...],
    operands: Sequence[Array],
) -> Array:
    work = work._replace(bytes=work.bytes + sum(x.nbytes for x in operands))
    return run_task(label, work, function, origin, *options, *operands)
