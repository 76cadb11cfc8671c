"""Least squares of any shape and rank: QR, and then the SVD of the triangle."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from multigpu.backend.entries import conjugate_in_place, scales_for
from multigpu.backend.exponents import shifted
from multigpu.backend.protocol import Array
from multigpu.dense.blas.combination import combine, shift
from multigpu.dense.blas.measures import (
    measure,
)
from multigpu.dense.blas.product import product
from multigpu.dense.checks import check_matrix
from multigpu.dense.context import Context, Result
from multigpu.dense.factorizations import qr
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.dense.solvers.conditioning import rank_noise
from multigpu.dense.spectral.svd import cost_of, decompose, square_of
from multigpu.errors import overflow
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def lstsq(
    a: Any, b: Any, *, rcond: float | None = None, block: int | None = None
) -> tuple[Array, Array, int, Array]:
    """The shortest x among those that minimize ``a @ x - b``, as `numpy.linalg.lstsq`.

    Parameters
    ----------
    a : (m, n)
    b : (m,) or (m, k)
    rcond
        Singular values up to this fraction of the largest count as zero. If it is negative, it is
        epsilon. By default it is max(m, n) epsilon, but in single precision, where that would
        discard too much, at most (64 + 4 sqrt(min(m, n))) epsilon.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Returns
    -------
    x : (n,) or (n, k)
    residuals : (1,), (k,) or (0,)
        The squared norm of each residual. Empty unless the rank is n and m > n.
    rank : int
    s : (min(m, n),)
        The singular values of `a`.

    Examples
    --------
    >>> import multigpu as mg
    >>> x, residuals, rank, s = mg.lstsq([[1, 1], [1, 1], [1, 1]], [1, 2, 3])
    >>> x.round(12), rank
    (array([1., 1.]), 1)
    """
    a, b = as_operand(a, "a"), as_operand(b, "b")
    block = check_matrix(a, block, square=False)
    if b.ndim not in (1, 2) or len(b) != len(a):
        raise ValueError(
            "b must be a vector or a matrix with as many rows as a, "
            f"but their shapes are {a.shape} and {b.shape}"
        )
    if rcond is not None and (not isinstance(rcond, Real) or np.isnan(rcond)):
        raise ValueError(f"rcond must be a number or None, not {rcond!r}")
    context = Context.of(a, b, block=block)
    dtype, real = context.dtype, np.finfo(context.dtype).dtype
    eps = float(np.finfo(dtype).eps)
    default = max(rank_noise(a.shape, dtype), max(a.shape) * float(np.finfo(float).eps))
    cutoff = default if rcond is None else eps if rcond < 0 else float(rcond)
    vectors = (min(a.shape),), (b.shape[1] if b.ndim == 2 else 1,), (0,)
    results = [Result((a.shape[1], *b.shape[1:])), *(Result(shape, real) for shape in vectors)]
    (x, s, residuals, nothing), rank, _ = context.run(
        "lstsq", partial(_lstsq, cutoff), a, b, cost=cost_of(context, a.shape), results=results
    )
    return x, residuals if rank == a.shape[1] < len(a) else nothing, rank, s


def _lstsq(cutoff: float, grid: Grid, a: Chunked, given: Tiled) -> Output:
    """The note is the rank."""
    (m, n), wide = a.shape, a.shape[0] < a.shape[1]
    b = combine(grid, grid.distribution(given.shape, a.tiling()), Term(given))
    scales = scales_for(measure(b, "b").largest, grid.dtype)
    if (scales != 1).any():
        b = combine(grid, b.distribution, Term(b, scales))
    factor = qr.factor(grid, a.T, "the transpose of a") if wide else qr.factor(grid, a)
    # A = Q U S V^H, or if it is wide, A = U S V^H Q^T
    u, s, vh = decompose(grid, square_of(factor, transposed=wide), vectors=True)
    assert u is not None and vh is not None
    values = s.astype(np.float64)
    rank = int((values > cutoff * values.max(initial=0)).sum())
    unit = scales_for(values.max(initial=0), grid.dtype)
    inverses = np.r_[1 / (unit * values[:rank]), np.zeros(len(values) - rank)]
    c = b if wide else factor.times(b, "b", adjoint=True)
    v = combine(grid, vh.shape, Term(vh, inverses, trans="C"))
    x, residuals = product(grid, v, product(grid, u, c, ("C", "N"))), np.zeros(b.shape[1])
    with np.errstate(over="ignore"):
        if wide:
            x = _conjugated(factor.times(_conjugated(x), "x", adjoint=False))
        elif rank == n < m:
            fitted = factor.times(c, "b", adjoint=False)
            errors = combine(grid, b.distribution, Term(b), Term(fitted, -1))
            residuals = (measure(errors).squares / scales / scales).astype(s.dtype)
    shift(x, factor.summary.shift + np.frexp(unit)[1] - np.frexp(scales)[1])
    s = shifted(np, s, -factor.summary.shift)
    if not np.isfinite(s).all():
        raise grid.failure(overflow("a singular value", s.dtype))
    return Output([x, s, residuals, np.empty(0)], rank, finite="the solution")


def _conjugated(x: DistributedMatrix) -> DistributedMatrix:
    for slab in x.slabs:
        conjugate_in_place(x.backend, x.array(slab, write=True))
    return x
