"""Products with tridiagonal matrices, of blocks that are whole or that chunks have cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, Banded
from multigpu.batched.band_block import Options, placed, result_for
from multigpu.batched.chunk import on_device
from multigpu.batched.lazy import map_chunks
from multigpu.batched.spike_graph import in_pieces
from multigpu.runtime.execution.plan import Chunks
from multigpu.runtime.monitoring.telemetry import flops_in, named

FLOPS = 5


@named("multiply")
def multiply_block(
    backend: Backend, origin: tuple[int, ...], options: Options, *operands: Array
) -> Array:
    *diagonals, x = placed(backend, operands, options.dtype)
    if (out := result_for(backend, diagonals, x, options.axis)).size:
        backend.matmul_tridiagonal(Banded(diagonals, x, options.axis, options.periodic, 0), out=out)
    return out


@np.errstate(all="ignore")
def multiply_piece(
    backend: Backend, options: Options, operands: Sequence[Array], beside: Sequence[Array | None]
) -> Array:
    """`beside` has the row of x before this piece and the row after it, where there are such."""
    out = multiply_block(backend, (), options._replace(periodic=False), *operands)
    for end, diagonal, x in zip(_ends(options.axis), operands[::2], beside, strict=True):
        if x is not None:
            out[end] += on_device(backend, diagonal[end], out.dtype) * on_device(
                backend, x, out.dtype
            )
    return out


def _ends(axis: int) -> list[tuple[slice, ...]]:
    return [(*[slice(None)] * axis, end) for end in (slice(1), slice(-1, None))]


def multiply_in_pieces(operands: Sequence[Array], chunks: Chunks, options: Options) -> Array:
    """Lazily, for (dl, d, du, x) whose product has these chunks. Only their end rows travel."""
    import dask.array as da

    aligned, axis = in_pieces(operands, chunks, options.axis), options.axis
    x, count = aligned[-1], len(chunks[axis])
    planes = *x.chunks[:axis], (1,) * count, *x.chunks[axis + 1 :]
    firsts, lasts = (x.map_blocks(_copied, end, chunks=planes, meta=x) for end in _ends(axis))
    beside = da.roll(lasts, 1, axis), da.roll(firsts, -1, axis)
    return map_chunks(
        "matmul_tridiagonal", _of_chunk, [*aligned, *beside], options, sum(chunks[axis]),
        chunks=chunks, dtype=options.dtype, flops_per_entry=flops_in(options.dtype, FLOPS),
    )  # fmt: skip


def _copied(x: Array, index: Any) -> Array:
    return x[index].copy()


@named("multiply")
def _of_chunk(
    backend: Backend, origin: tuple[int, ...], options: Options, n: int, *blocks: Array
) -> Array:
    *operands, before, after = blocks
    start, size = origin[options.axis], operands[-1].shape[options.axis]
    beside = (
        before if options.periodic or start else None,
        after if options.periodic or start + size < n else None,
    )
    return multiply_piece(backend, options, operands, beside)
