"""The singular value decomposition."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.exponents import shifted
from multigpu.backend.protocol import LOWER, UPPER, Array, DType
from multigpu.backend.select import to_host
from multigpu.batched import stacks
from multigpu.batched.chunk import Chunk
from multigpu.batched.fusing import fused_first
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.blas.combination import combine
from multigpu.dense.checks import check_count, check_matrix
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.factorizations import qr
from multigpu.dense.factorizations.householder import SCRATCH, orthonormalized
from multigpu.dense.factorizations.tsqr import is_tall
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.dense.spectral import polar, truncated
from multigpu.dense.spectral.polar_svd import Decomposition, by_polar
from multigpu.dense.spectral.spectrum import gathered_on, held_by, largest_on_one_device
from multigpu.errors import ConvergenceError
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.placement import Placement, Resources
from multigpu.runtime.execution.retry import one_operation
from multigpu.runtime.monitoring.telemetry import named

_WORKSPACE = 10
"""Beside the results, one device needs so many matrices: three copies, and cuSOLVER's seven."""


@one_operation()
def svd(
    a: Any, *, k: int | None = None, full_matrices: bool = False, block: int | None = None
) -> tuple[Array, Array, Array]:
    """(u, s, vh) with ``a == (u * s) @ vh``, and s descending.

    The shapes are (..., m, k), (..., k) and (..., k, n). A small `k` is found by iteration, which
    reads `a` where it lies, and costs a fraction of the whole. Otherwise a tall or wide matrix is
    first made square by QR. That is solved on one device if it fits, and else on all workers.

    Parameters
    ----------
    a : (..., m, n)
    k
        Only so many of the largest singular values. By default all min(m, n).
    full_matrices
        Complete u to (..., m, m) and vh to (..., n, n). It cannot go with `k`.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    ValueError
        If `a` holds NaN or infinity.
    ConvergenceError

    Examples
    --------
    >>> import multigpu as mg
    >>> u, s, vh = mg.svd([[0, 2], [3, 0], [0, 0]])
    >>> s, u.shape
    (array([3., 2.]), (3, 2))
    >>> [x.shape for x in mg.svd([[0, 2], [3, 0], [0, 0]], k=1)]
    [(3, 1), (1,), (1, 2)]
    """
    if full_matrices and k is not None:
        raise ValueError("full_matrices asks for all singular vectors, and k for a few; give one")
    s, u, vh = _decompose(a, k, block, vectors=True, full=bool(full_matrices))
    return u, s, vh


@one_operation()
def svdvals(a: Any, *, k: int | None = None, block: int | None = None) -> Array:
    """The descending singular values of a matrix, or of each one of a stack. See `svd`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.svdvals([[0, 2], [3, 0]])
    array([3., 2.])
    """
    return _decompose(a, k, block, vectors=False)[0]


def _fits(devices: Resources | Placement, dtype: DType, order: int) -> bool:
    return order <= largest_on_one_device(devices, dtype, _WORKSPACE + 3)


def cost_of(context: Context, shape: tuple[int, int]) -> Cost:
    """Return the cost of QR, unless the matrix is square, and then of the square one's SVD."""
    k, m = sorted(shape)
    fits = _fits(context.executor.resources(), context.dtype, k) and not context.spread
    of_square = (0 if fits else polar.MATRICES) * k / max(m, 1)
    flops = 6 * m * k**2 + (14 if fits else 2 * polar.SPLIT_FLOPS) * k**3
    if is_tall((m, k), context.block):
        return Cost((m, k), 1 + of_square, flops, "tall")
    return Cost((m, k), 1 + of_square, flops, "pivoted" if fits else "everywhere", SCRATCH)


class _Wanted(NamedTuple):
    """How many singular values, and with `vectors`, whether those are completed."""

    k: int
    vectors: bool
    full: bool = False

    def shapes(self, m: int, n: int) -> list[tuple[int, ...]]:
        pair = [(m, m), (n, n)] if self.full else [(m, self.k), (self.k, n)]
        return [(self.k,), *pair][: 3 if self.vectors else 1]


def _decompose(
    a: Any, k: int | None, block: int | None, *, vectors: bool, full: bool = False
) -> list[Array]:
    """Return s, and with `vectors` u and vh."""
    a = as_operand(a, "a")
    context = Context.of(a, block=check_matrix(a, block, square=False, stack=True))
    (m, n), (short, long) = a.shape[-2:], sorted(a.shape[-2:])
    wanted = _Wanted(short if k is None else check_count(k, a.shape), vectors, full and m != n)
    shapes, fits = wanted.shapes(m, n), _fits(context.executor.resources(), context.dtype, long)
    results = [Result(shapes[0], np.finfo(context.dtype).dtype), *map(Result, shapes[1:])]
    if a.ndim == 2 and k and (cost := truncated.cost_if_it_pays(context, a.shape, wanted.k)):
        with suppress(ConvergenceError):
            function = partial(truncated.solve, wanted.k, vectors)
            return context.run("svd", function, a, cost=cost, results=results).arrays
    if a.ndim == 2 and short and (long >= 2 * short or not fits or context.spread or wanted.full):
        cost = cost_of(context, a.shape)
        if wanted.full:
            cost = Cost(
                (long, long), 1 + cost.matrices * short / long, cost.flops, "pivoted", SCRATCH
            )
        return context.run("svd", partial(_spread, wanted), a, cost=cost, results=results).arrays
    return over_stack(
        _of_chunk, [a], wanted, results=[Each(shape, len(shape) == 1) for shape in shapes],
        flops=flops_of(m, n, vectors), workspace=_WORKSPACE * m * n, executor=context.executor,
    )[0]  # fmt: skip


def flops_of(m: int, n: int, vectors: bool) -> float:
    return (14 if vectors else 4) * max(m, n) * min(m, n) ** 2


def _spread(wanted: _Wanted, grid: Grid, a: Chunked) -> Output:
    """The shapes of the results crop them to the first k."""
    found = _through_qr(grid, a, wanted.vectors, decompose, full=wanted.full)
    return Output(found, finite="a singular value")


def _through_qr(
    grid: Grid,
    a: Chunked,
    vectors: bool,
    of_square: Callable[..., Decomposition],
    *,
    full: bool = False,
) -> list[Any]:
    """Return s, and with `vectors` u and vh. Those of a wide matrix are terms."""
    (m, n), wide = a.shape, a.shape[0] < a.shape[1]
    factor = None
    if m != n:
        factor = qr.factor(grid, a.T, "the transpose of a") if wide else qr.factor(grid, a)
    u, s, vh = of_square(grid, square_of(factor) if factor else a, vectors=vectors)
    s = shifted(np, s, -factor.summary.shift if factor else 0)
    if u is None or vh is None:
        return [s]
    u = factor.times(u, "u", adjoint=False) if factor else u
    u = orthonormalized(grid, u, max(m, n)) if full else u
    return [s, Term(vh, trans="T"), Term(u, trans="T")] if wide else [s, u, vh]


def square_of(factor: qr.Factored, *, transposed: bool = False) -> DistributedMatrix:
    """Return the R of a tall matrix, or its transpose, with the factor's shift."""
    stored = factor.triangle.matrix
    term = Term(stored, trans="T", band=LOWER) if transposed else Term(stored, band=UPPER)
    return combine(stored.grid, (stored.shape[1], stored.shape[1]), term)


def decompose(grid: Grid, a: Tiled, *, vectors: bool) -> Decomposition:
    """Decompose a square matrix, on the first rank if it fits there and need not be spread."""
    n, placement = a.shape[0], grid.placement
    if n and (placement.asked or not _fits(placement, grid.dtype, n)):
        return by_polar(grid, a, vectors=vectors)
    whole, s, pair = gathered_on(grid, a, 0), np.zeros(n, np.finfo(grid.dtype).dtype), [None, None]
    if whole is not None:
        with grid.task("svd", "stack"):
            (values, *pair), _ = svd_of_chunk(
                Chunk(grid.backend, (), (), grid.dtype), vectors, whole
            )
            grid.counter.add_flops(grid, flops_of(n, n, vectors))
            s[:] = to_host(values)
    grid.world.broadcast(s, 0)
    if not vectors:
        return None, s, None
    return held_by(grid, 0, pair[0], a.shape), s, held_by(grid, 0, pair[1], a.shape)


@named("svd")
def _of_chunk(chunk: Chunk, wanted: _Wanted, a: Array) -> tuple[list[Array], None]:
    results, _ = svd_of_chunk(chunk, wanted.vectors, a)
    m, n = a.shape[-2:]
    if wanted.k < min(m, n):
        crops = (np.s_[..., : wanted.k],) * 2 + (np.s_[..., : wanted.k, :],)
        results = [x[crop].copy() for x, crop in zip(results, crops, strict=False)]
    elif wanted.full and m > n:
        results[1] = _completed(chunk, results[1])
    elif wanted.full:
        results[2] = _completed(chunk, results[2].swapaxes(-2, -1)).swapaxes(-2, -1)
    return results, None


def _completed(chunk: Chunk, u: Array) -> Array:
    """Add columns that make each matrix of orthonormal columns unitary."""
    m, k = u.shape[-2:]
    padded = chunk.backend.xp.zeros((*chunk.batch, m, m), u.dtype)
    padded[..., :k] = u
    (_, q), _ = stacks.qr(chunk, True, padded)
    q[..., :k] = u
    return q


@named("svd")
@fused_first("svd")
def svd_of_chunk(chunk: Chunk, vectors: bool, a: Array) -> tuple[list[Array], None]:
    backend, a = chunk.backend, chunk.load("a", a)
    (count, m, n), k, real = a.shape, min(a.shape[1:]), np.finfo(a.dtype).dtype
    if not a.size:
        u, s, vh = chunk.empty(m, k), backend.xp.empty((count, k), real), chunk.empty(k, n)
    else:
        shifts = chunk.normalize(a)
        a = chunk.copied(a.swapaxes(1, 2)) if m < n else a
        u, s, vh, declined = backend.svd_stack(a, vectors=vectors)
        for i in declined:  # These are large, and close to singular.
            grid = Grid.alone(backend, a[i].shape, a.dtype)
            values, *pair = _through_qr(grid, Chunked.replicated(a[i]), vectors, by_polar)
            s[i] = backend.asarray(values)
            for out, x in zip((u, vh), pair, strict=False):
                out[i] = x.array(x.slabs[0])
        chunk.unshift(s, shifts, "a singular value")
        if vectors and m < n:
            u, vh = vh.swapaxes(1, 2), u.swapaxes(1, 2)
    return [chunk.shaped(x) for x in (s, u, vh)[: 3 if vectors else 1]], None
