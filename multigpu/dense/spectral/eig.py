"""Eigenvalues and eigenvectors of general matrices, on one device for each matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.batched.chunk import Chunk
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.checks import check_matrix
from multigpu.errors import ConvergenceError
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.monitoring.telemetry import named

_WORKSPACE = 12


def eig(a: Any) -> tuple[Array, Array]:
    """(w, v) with ``a @ v == v * w``, both complex, in no particular order.

    The columns of v have length 1. A real matrix's eigenvalues are exactly real, or exact
    conjugates side by side. The vectors of a repeated eigenvalue may be dependent. Each matrix must
    fit one device. For a Hermitian one, `eigh` is faster and gives orthonormal vectors.

    Parameters
    ----------
    a : (..., n, n)

    Raises
    ------
    ValueError
        If `a` holds NaN or infinity.
    ConvergenceError
        Also if a residual has lost half its digits.

    Examples
    --------
    >>> import multigpu as mg
    >>> w, v = mg.eig([[0, -2], [2, 0]])
    >>> w.imag.round(12), abs(v).round(4).tolist()
    (array([ 2., -2.]), [[0.7071, 0.7071], [0.7071, 0.7071]])
    """
    w, v = _diagonalize(a, vectors=True)
    return w, v


def eigvals(a: Any) -> Array:
    """The complex eigenvalues of a general matrix, or of each one of a stack. See `eig`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.eigvals([[1, 5], [0, 3]])
    array([1.+0.j, 3.+0.j])
    """
    return _diagonalize(a, vectors=False)[0]


def _diagonalize(a: Any, *, vectors: bool) -> list[Array]:
    a = as_operand(a, "a")
    check_matrix(a, None, square=True, stack=True)
    n = a.shape[-1]
    results = [Each((n,), complex=True), Each((n, n), complex=True)][: 1 + vectors]
    flops = (25 if vectors else 10) * n**3
    return over_stack(
        _eig, [a], vectors, results=results, flops=flops, workspace=_WORKSPACE * n * n
    )[0]


@named("eig")
def _eig(chunk: Chunk, vectors: bool, given: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", given)
    if not a.size:
        dtype = np.result_type(a.dtype, np.complex64)
        results = [chunk.backend.xp.empty(shape, dtype) for shape in (a.shape[:2], a.shape)]
        return [chunk.shaped(x) for x in results[: 1 + vectors]], None
    shifts = chunk.normalize(a)
    values, v = chunk.backend.eig_stack(chunk.copied(a) if vectors else a, vectors=vectors)
    if vectors:
        _check(chunk, a, values, v)
    chunk.unshift(values, shifts, "an eigenvalue")
    return [chunk.shaped(x) for x in (values, v)[: 1 + vectors]], None


def _check(chunk: Chunk, a: Array, values: Array, v: Array) -> None:
    """Balancing makes eigenvalues more accurate, but can spoil a badly scaled matrix's vectors."""
    residuals = chunk.backend.matmul_stack(a.astype(v.dtype, copy=False), v) - v * values[:, None]
    errors, norms = (to_host(abs(x).sum(axis=1).max(axis=1)) for x in (residuals, a))
    limits = norms * (a.shape[1] * np.finfo(a.dtype).eps) ** 0.5
    if (bad := np.flatnonzero(~(errors <= limits))).size:
        which = f" of matrix {chunk.locate(int(bad[0]))}" if chunk.batch else ""
        error = errors[bad[0]] / norms[bad[0]]
        raise ConvergenceError(
            f"an eigenvector{which} has a relative residual of {error:.1e}; "
            "scale the rows and columns alike, or use a wider dtype"
        )
