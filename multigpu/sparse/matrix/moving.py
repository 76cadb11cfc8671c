"""Dense operands on their way to the row blocks: only the entries that each block needs move."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.data.regions import Pieces, assemble, bring, shape_of
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Chunks, Handle, Plan
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.block import Block, Box, Halo
from multigpu.sparse.matrix.distributed_csr import DistributedCsr
from multigpu.sparse.matrix.partition import Edges, ranges

Rows = tuple[list[Pieces], tuple[int, ...]]
"""Some rows of a dense operand, as they arrive, and their shape."""


def deal(plan: Plan, x: Array, edges: Edges, workers: Sequence[str]) -> list[Handle]:
    """Bring each worker its `Rows` of a vector, or of matrices of shape (..., n, k)."""
    source, dealt = plan.source(x), []
    for rows, worker in zip(ranges(edges), workers, strict=True):
        region = [slice(0, size) for size in x.shape]
        region[max(x.ndim - 2, 0)] = slice(rows.start, rows.stop)
        pieces = bring(plan, source, tuple(region), to=worker, movable=True)
        dealt.append(plan.inline(_rows, pieces, shape_of(tuple(region))))
    return dealt


def _rows(pieces: list[Pieces], shape: tuple[int, ...]) -> Rows:
    return pieces, shape


def side_by_side(backend: Backend, rows: Rows, dtype: DType) -> Array:
    """Join the rows into a vector or one wide matrix, which may be a view of the operand."""
    x = assemble(backend, *rows, dtype, share=True)
    if x.ndim <= 2:
        return x
    return np.moveaxis(x, -2, 0).reshape(x.shape[-2], math.prod(x.shape[:-2]) * x.shape[-1])


def contiguous(backend: Backend, rows: Rows, dtype: DType) -> Array:
    return backend.xp.ascontiguousarray(side_by_side(backend, rows, dtype))


def as_operand_was(x: Array, shape: tuple[int, ...]) -> Array:
    """Undo `side_by_side`, for an operand of `shape`."""
    return x if len(shape) <= 2 else np.moveaxis(x.reshape(len(x), *shape[:-2], shape[-1]), 0, -2)


@named("share")
def share(backend: Backend, rows: Rows, dtype: DType) -> Box:
    return Box(side_by_side(backend, rows, dtype))


def needed(plan: Plan, a: DistributedCsr, shares: Sequence[Handle], rank: int) -> list[Handle]:
    """Return boxes of the entries that block `rank` needs from the `shares`, in column order.

    A share that the block needs nothing from may be None. Its own share, if any, comes whole.
    """
    homes, parts = a.homes(plan), []
    for peer, count in enumerate(a.tallies[rank].ghosts):
        if peer == rank and shares[peer] is not None:
            parts.append(plan.inline(_own, shares[peer], a.halos[peer], a.blocks[rank], rank))
        elif count:
            arguments = shares[peer], a.halos[peer], rank
            parts.append(plan.call(_pick, *arguments, on=homes[peer], priority=1, movable=True))
    return parts


def _own(share: Box, halo: Halo, block: Block, rank: int) -> Box:
    return share if block.own else _picked(share, halo.sends.get(rank, block.ghosts[:0]))


@named("pick")
def _pick(backend: Backend, share: Box, halo: Halo, rank: int) -> Box:
    return _picked(share, halo.sends[rank])


def _picked(share: Box, rows: Array) -> Box:
    return Box(csr.take(share.value, rows) if isinstance(share.value, Csr) else share.value[rows])


def extended(backend: Backend, parts: Sequence[Box]) -> Array:
    """Join the boxes from `needed` into an array with one row for each column of the block."""
    xp, arrays = backend.xp, [part.value for part in parts]
    return xp.ascontiguousarray(arrays[0] if len(arrays) == 1 else xp.concatenate(arrays))


def unboxed(plan: Plan, boxes: Sequence[Handle], workers: Sequence[str]) -> list[Handle]:
    held = zip(boxes, workers, strict=True)
    return [plan.call(_unbox, box, on=worker, movable=True) for box, worker in held]


@named("unbox")
def _unbox(backend: Backend, box: Box) -> Array:
    return box.value


def chunks_of(shape: tuple[int, ...], edges: Edges) -> Chunks:
    """Return the chunks of a result that is like an operand of `shape`, with rows at `edges`."""
    chunks: list[tuple[int, ...]] = [(size,) for size in shape]
    chunks[max(len(shape) - 2, 0)] = tuple(map(len, ranges(edges)))
    return tuple(chunks)


def result(
    plan: Plan, executor: Executor, handles: list[Handle], chunks: Chunks, dtype: DType
) -> Array:
    return executor.array(plan.stage(plan.as_chunks(handles, chunks)), chunks, dtype)
