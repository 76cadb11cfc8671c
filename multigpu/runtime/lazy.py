"""Applying a batched function: at once to plain arrays, and lazily to Dask's, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.runtime.graph import ClusterSite
from multigpu.runtime.operands import is_dask
from multigpu.runtime.plan import Chunks
from multigpu.runtime.plugin import run_task
from multigpu.runtime.site import site_of
from multigpu.runtime.telemetry import Work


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
    site = site_of(*operands)
    if not isinstance(site, ClusterSite) and not site.as_dask:
        with site.backend.task():
            return function(site.backend, (0,) * len(shape), *options, *operands)

    import dask.array as da

    chunks = _common_chunks(operands, shape, dtype, whole_axes)
    aligned = []
    for x in operands:
        own = tuple(
            (size,) if axis in whole_axes or size != shape[axis] else chunks[axis]
            for axis, size in enumerate(x.shape)
        )
        if is_dask(x):
            aligned.append(x.rechunk(own, method="tasks"))
        else:
            # A copy, since the caller may change the array before the result is computed.
            held = to_host(x) if isinstance(site, ClusterSite) else x
            aligned.append(da.from_array(held.copy(), own, name=False, asarray=False))

    if isinstance(site, ClusterSite):
        meta = site.meta(len(shape), dtype)
    else:
        meta = site.backend.xp.empty((0,) * len(shape), dtype)
    starts = [list(accumulate(sizes, initial=0)) for sizes in chunks]
    task = partial(_run_chunk, operation, function, options, starts, dtype, flops_per_entry)
    return da.map_blocks(task, *aligned, chunks=chunks, meta=meta, token=operation)


def _common_chunks(
    operands: Sequence[Array], shape: tuple[int, ...], dtype: DType, whole_axes: Sequence[int]
) -> Chunks:
    """The chunks of the largest Dask operand, joined along `whole_axes` and kept to a sane size."""
    from dask.array.core import normalize_chunks

    lazy = sorted(filter(is_dask, operands), key=lambda x: -x.size)
    cut = any(len(lazy[0].chunks[axis]) > 1 for axis in whole_axes)
    wanted: list[Any] = []
    for axis, size in enumerate(shape):
        spanning = [x.chunks[axis] for x in lazy if x.shape[axis] == size]
        if axis in whole_axes or not size:
            wanted.append((size,))
        elif cut or not spanning:
            wanted.append("auto" if 0 not in shape else (size,))
        else:
            wanted.append(spanning[0])
    largest = dtype.itemsize * max(lazy[0].size // lazy[0].npartitions, 1)
    return normalize_chunks(tuple(wanted), shape, largest if cut else None, dtype)


def _run_chunk(
    operation: str,
    function: Callable[..., Array],
    options: tuple[object, ...],
    starts: list[list[int]],
    dtype: DType,
    flops_per_entry: float,
    *operands: Array,
    block_id: tuple[int, ...],
) -> Array:
    origin = tuple(axis[i] for axis, i in zip(starts, block_id, strict=True))
    entries = 1
    for axis, i in zip(starts, block_id, strict=True):
        entries *= axis[i + 1] - axis[i]
    touched = entries * dtype.itemsize + sum(x.nbytes for x in operands)
    work = Work(flops=entries * flops_per_entry, bytes=touched)
    return run_task(operation, work, function, origin, *options, *operands)
