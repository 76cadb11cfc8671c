"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.batched import stacks
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.checks import check_matrix
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.factorizations.householder import SCRATCH
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.dense.run import Output
from multigpu.dense.spectral import polar, spectrum
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def eigh(a: Any, *, block: int | None = None) -> tuple[Array, Array]:
    """(w, v) with ``a @ v == v * w``: ascending eigenvalues, and orthonormal eigenvectors.

    A matrix that fits a device is solved there. A larger one is divided over the workers.

    Parameters
    ----------
    a : (..., n, n)
        Hermitian. Only its lower triangle is read.
    block
        The width of the block columns. Giving it divides the matrix, however small it is.

    Raises
    ------
    ValueError
        If the lower triangle holds NaN or infinity.
    ConvergenceError

    References
    ----------
    Nakatsukasa and Higham, "Stable and efficient spectral divide and conquer algorithms for the
    symmetric eigenvalue decomposition and the SVD", SIAM J. Sci. Comput. 35, 2013.

    Examples
    --------
    >>> import multigpu as mg
    >>> w, v = mg.eigh([[2, 1], [1, 2]])
    >>> w, abs(v[:, 0]).round(4)
    (array([1., 3.]), array([0.7071, 0.7071]))
    """
    a = as_operand(a, "a")
    context = Context.of(a, block=check_matrix(a, block, square=True, stack=True))
    w, v = _diagonalize(context, a, vectors=True)
    return w, v


@one_operation()
def eigvalsh(a: Any, *, block: int | None = None) -> Array:
    """The ascending eigenvalues of a Hermitian matrix, or of each one of a stack. See `eigh`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.eigvalsh([[2, 1], [1, 2]])
    array([1., 3.])
    """
    a = as_operand(a, "a")
    context = Context.of(a, block=check_matrix(a, block, square=True, stack=True))
    return _diagonalize(context, a, vectors=False)[0]


def _diagonalize(context: Context, a: Array, *, vectors: bool) -> list[Array]:
    n, dtype, resources = a.shape[-1], context.dtype, context.executor.resources()
    fits = n <= spectrum.largest_on_one_device(resources, dtype, spectrum.WORKSPACE + 1)
    if a.ndim > 2 or n <= 1 or (fits and not (context.block or resources.grid)):
        return over_stack(
            stacks.eigh, [a], vectors,
            results=[Each((n,), real=True), Each((n, n))][: 1 + vectors],
            flops=spectrum.flops(n, vectors), workspace=(spectrum.WORKSPACE - 1) * n * n,
            executor=context.executor,
        )[0]  # fmt: skip
    cost = Cost(a.shape, polar.MATRICES, polar.SPLIT_FLOPS * n**3, "everywhere", SCRATCH)
    results = [Result((n,), np.finfo(dtype).dtype), Result(a.shape)][: 1 + vectors]
    return context.run("eigh", partial(_spread, vectors), a, cost=cost, results=results).arrays


def _spread(vectors: bool, grid: Grid, a: Tiled) -> Output:
    return Output(spectrum.diagonalize(grid, a, vectors=vectors), finite="an eigenvalue")
