"""Unitary reductions to tridiagonal and to bidiagonal form, on one device for each matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.entries import drop_imaginary_diagonal
from multigpu.backend.protocol import LOWER, Array
from multigpu.batched.chunk import Chunk
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.checks import check_matrix
from multigpu.errors import OutOfMemoryError
from multigpu.runtime.data.operands import as_operand, common_dtype
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.monitoring.telemetry import named

_MOST_ENTRIES = 2**31 - 1


def tridiagonalize(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array]:
    """(d, e, q) with ``a == q @ T @ q^H``, for the real tridiagonal T that has d and e.

    Parameters
    ----------
    a : (..., n, n)
        Hermitian. Only its lower triangle is read.
    block
        Ignored: each matrix must fit one device.

    Returns
    -------
    d : (..., n)
    e : (..., n - 1)
    q : (..., n, n)

    Raises
    ------
    OutOfMemoryError
        Before any work, if a matrix does not fit.

    Examples
    --------
    >>> import multigpu as mg
    >>> d, e, q = mg.tridiagonalize([[1, 3, 4], [3, 2, 0], [4, 0, 2]])
    >>> d.round(12), abs(e).round(12)
    (array([1., 2., 2.]), array([5., 0.]))
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=True, stack=True)
    _check_size(a)
    n = a.shape[-1]
    results = [*_diagonals(n), Each((n, n))]
    d, e, q = over_stack(
        _tridiagonalize, [a], results=results, flops=8 / 3 * n**3, workspace=2 * n * n
    )[0]
    return d, e, q


def bidiagonalize(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array, Array]:
    """(d, e, u, vh) with ``a == u @ B @ vh``, for the real bidiagonal B that has d and e.

    B is k x k, with k = min(m, n). It is upper bidiagonal, or lower if `a` is wide.

    Parameters
    ----------
    a : (..., m, n)
    block
        Ignored: each matrix must fit one device.

    Returns
    -------
    d : (..., k)
    e : (..., k - 1)
    u : (..., m, k)
    vh : (..., k, n)

    Raises
    ------
    OutOfMemoryError
        Before any work, if a matrix does not fit.

    Examples
    --------
    >>> import multigpu as mg
    >>> d, e, u, vh = mg.bidiagonalize([[3, 0], [4, 0], [0, 2]])
    >>> abs(d), abs(e)
    (array([5., 2.]), array([0.]))
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=False, stack=True)
    _check_size(a)
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    results = [*_diagonals(k), Each((m, k)), Each((k, n))]
    d, e, u, vh = over_stack(
        _bidiagonalize, [a], results=results, flops=6 * m * n * k, workspace=2 * m * n
    )[0]
    return d, e, u, vh


def _check_size(a: Array) -> None:
    """cuSOLVER has only 32-bit routines for these."""
    entries, size = a.shape[-2] * a.shape[-1], common_dtype(a).itemsize
    if entries > _MOST_ENTRIES and executor_of(a).backend_name == "cuda":
        raise OutOfMemoryError(
            entries * size,
            _MOST_ENTRIES * size,
            "a GPU, within the 2^31 entries that cuSOLVER can reduce,",
        )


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
