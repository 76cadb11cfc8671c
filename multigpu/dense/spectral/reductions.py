"""Unitary reductions to tridiagonal and to bidiagonal form, on one device or over a grid."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from multigpu.backend.entries import drop_imaginary_diagonal
from multigpu.backend.protocol import LOWER, Array
from multigpu.batched.chunk import Chunk
from multigpu.batched.fusing import OfChunk
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.checks import check_matrix
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.run import Output
from multigpu.dense.spectral import grid_reductions
from multigpu.errors import OutOfMemoryError
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation
from multigpu.runtime.monitoring.telemetry import named

_MOST_ENTRIES = 2**31 - 1
"""cuSOLVER has only 32-bit routines for these."""


@one_operation()
def tridiagonalize(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array]:
    """(d, e, q) with ``a == q @ T @ q^H``, for the real tridiagonal T that has d and e.

    Parameters
    ----------
    a : (..., n, n)
        Hermitian. Only its lower triangle is read.
    block
        The width of the block columns. Giving it spreads a matrix, even if it fits one device.

    Returns
    -------
    d : (..., n)
    e : (..., n - 1)
    q : (..., n, n)

    Raises
    ------
    OutOfMemoryError
        Before any work, if a matrix does not fit all devices together, or one of a stack its own.

    Examples
    --------
    >>> import multigpu as mg
    >>> d, e, q = mg.tridiagonalize([[1, 3, 4], [3, 2, 0], [4, 0, 2]])
    >>> d.round(12), abs(e).round(12)
    (array([1., 2., 2.]), array([5., 0.]))
    """
    a = as_operand(a, "a")
    context, n = Context.of(a, block=check_matrix(a, block, square=True, stack=True)), a.shape[-1]
    ways, results = (_tridiagonalize, grid_reductions.tridiagonalize), [Each((n, n))]
    d, e, q = _reduce(context, "tridiagonalize", ways, a, results, 8 / 3 * n**3)
    return d, e, q


@one_operation()
def bidiagonalize(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array, Array]:
    """(d, e, u, vh) with ``a == u @ B @ vh``, for the real bidiagonal B that has d and e.

    B is k x k, with k = min(m, n). It is upper bidiagonal, or lower if `a` is wide.

    Parameters
    ----------
    a : (..., m, n)
    block
        The width of the block columns. Giving it spreads a matrix, even if it fits one device.

    Returns
    -------
    d : (..., k)
    e : (..., k - 1)
    u : (..., m, k)
    vh : (..., k, n)

    Raises
    ------
    OutOfMemoryError
        Before any work, if a matrix does not fit all devices together, or one of a stack its own.

    Examples
    --------
    >>> import multigpu as mg
    >>> d, e, u, vh = mg.bidiagonalize([[3, 0], [4, 0], [0, 2]])
    >>> abs(d), abs(e)
    (array([5., 2.]), array([0.]))
    """
    a = as_operand(a, "a")
    context = Context.of(a, block=check_matrix(a, block, square=False, stack=True))
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    ways, results = (_bidiagonalize, grid_reductions.bidiagonalize), [Each((m, k)), Each((k, n))]
    d, e, u, vh = _reduce(context, "bidiagonalize", ways, a, results, 6 * m * n * k)
    return d, e, u, vh


def _reduce(
    context: Context,
    operation: str,
    ways: tuple[OfChunk, Callable[..., Output]],
    a: Array,
    unitary: list[Each],
    flops: float,
) -> list[Array]:
    """`ways` has the function for one device, and that for a grid."""
    shape, size, resources = a.shape[-2:], context.dtype.itemsize, context.executor.resources()
    results, entries = [*_diagonals(min(shape)), *unitary], math.prod(shape)
    too_many = entries > _MOST_ENTRIES and resources.backend == "cuda"
    too_large = too_many or 3 * entries * size > resources.capacity
    if a.ndim == 2 and min(shape) > 1 and (context.spread or too_large):
        # Each column reads the whole matrix, so paging it would take for ever.
        needed, room = 2.25 * entries * size, resources.capacity * len(resources.devices)
        if needed > room:
            raise OutOfMemoryError(int(needed), room, "the devices together")
        shapes = [Result(each.shape, each.dtype_for(context.dtype)) for each in results]
        cost = Cost(shape, 1.25, flops, "everywhere")
        return context.run(operation, ways[1], a, cost=cost, results=shapes).arrays
    if too_many:
        where = "a GPU, within the 2^31 entries that cuSOLVER can reduce,"
        raise OutOfMemoryError(entries * size, _MOST_ENTRIES * size, where)
    return over_stack(ways[0], [a], results=results, flops=flops, workspace=2 * entries)[0]


def _diagonals(n: int) -> list[Each]:
    return [Each((n,), real=True), Each((max(n - 1, 0),), real=True)]


def _no_diagonals(chunk: Chunk, a: Array) -> list[Array]:
    real = np.finfo(a.dtype).dtype
    return [
        chunk.backend.xp.empty((len(a), *each.shape), real) for each in _diagonals(min(a.shape[1:]))
    ]


@named("tridiagonalize")
def _tridiagonalize(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", a, LOWER)
    drop_imaginary_diagonal(chunk.backend, a)
    if not a.size:
        return [chunk.shaped(x) for x in (*_no_diagonals(chunk, a), a)], None
    shifts = chunk.normalize(a)
    d, e = chunk.backend.tridiagonalize_stack(a)
    for diagonal in (d, e):
        chunk.unshift(diagonal, shifts, "an entry of the reduced form")
    return [chunk.shaped(x) for x in (d, e, a)], None


@named("bidiagonalize")
def _bidiagonalize(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", a)
    (_, m, n), k = a.shape, min(a.shape[1:])
    if not a.size:
        nothing = *_no_diagonals(chunk, a), chunk.empty(m, k), chunk.empty(k, n)
        return [chunk.shaped(x) for x in nothing], None
    shifts = chunk.normalize(a)
    u = chunk.copied(a.swapaxes(1, 2)) if m < n else a
    d, e, vh = chunk.backend.bidiagonalize_stack(u)
    u, vh = (vh.swapaxes(1, 2), u.swapaxes(1, 2)) if m < n else (u, vh)
    for diagonal in (d, e):
        chunk.unshift(diagonal, shifts, "an entry of the reduced form")
    return [chunk.shaped(x) for x in (d, e, u, vh)], None
