"""Norms of matrices."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.batched import stacks
from multigpu.batched.chunk import Chunk
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import in_range, measure, read
from multigpu.dense.checks import check_matrix
from multigpu.dense.context import Context
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.dense.spectral.svd import flops_of, svd_of_chunk, svdvals
from multigpu.errors import overflow
from multigpu.runtime.data.collecting import to_numpy
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation
from multigpu.runtime.monitoring.telemetry import named

_ORDERS: tuple[object, ...] = "fro", 1, 2, np.inf


@one_operation()
def norm(a: Any, *, ord: str | float = "fro", block: int | None = None) -> Any:
    """A matrix's norm, as a scalar on the host, or for a stack an array of its kind.

    Squares neither overflow nor underflow on the way.

    Parameters
    ----------
    a : (..., m, n)
    ord
        "fro" for the Frobenius norm, 1 for the largest sum of moduli in a column, `numpy.inf` for
        the largest in a row, and 2 for the largest singular value.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    ValueError
        If `a` holds NaN or infinity.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.norm([[[3, 0], [0, 4]], [[1, 1], [1, 1]]])
    array([5., 2.])
    """
    if np.ndim(ord) or ord not in _ORDERS:
        raise ValueError(f"ord must be 'fro', 1, 2 or numpy.inf, not {ord!r}")
    a = as_operand(a, "a")
    context = Context.of(a, block=check_matrix(a, block, square=False, stack=True))
    (m, n), real = a.shape[-2:], np.finfo(context.dtype).dtype.type
    if a.ndim > 2:
        flops = flops_of(m, n, False) if ord == 2 else 2 * m * n
        return over_stack(_norms, [a], ord, results=[Each((), real=True)], flops=flops)[0][0]
    if ord == 2:
        return to_numpy(svdvals(a, block=block)).max(initial=0)
    value = context.run("norm", partial(_norm, ord), a, cost=Cost(a.shape, 2, 2 * m * n)).note
    if value > float(np.finfo(real).max):
        raise overflow("the norm", np.dtype(real))
    return real(value)


@named("norm")
def _norms(chunk: Chunk, ord: str | float, a: Array) -> tuple[list[Array], None]:
    if ord == 2 and a.size:
        return [svd_of_chunk(chunk, False, a)[0][0][..., 0].copy()], None
    return stacks.norm(chunk, "fro" if ord == "fro" else "columns" if ord == 1 else "rows", a)


def _norm(ord: str | float, grid: Grid, a: Tiled) -> Output:
    matrix, scale, sizes = in_range(read(grid, a))
    if ord == np.inf:
        sizes = measure(combine(grid, a.shape[::-1], Term(matrix, trans="T")))
    return Output(note=(sizes.frobenius if ord == "fro" else sizes.one_norm) / scale)
