"""The matrix exponential. Across the workers it is the method of `taylor`, on their products."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from multigpu.backend import taylor
from multigpu.backend.protocol import Array
from multigpu.batched.chunk import Chunk
from multigpu.batched.expm import NOMINAL_PRODUCTS, expm_of_each, exponentials, square_stack
from multigpu.batched.spreading import lazily_over_stack
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import diagonal_of, measure
from multigpu.dense.blas.product import product
from multigpu.dense.checks import check_block
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.int8.choice import may_gain
from multigpu.dense.int8.general import powers_gain
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.execution.placement import Int8Setting, int8_setting
from multigpu.runtime.monitoring.telemetry import named, note_int8_share
from multigpu.runtime.monitoring.warning import warn

_ON_ONE_DEVICE, _ON_A_GRID = 10, 7
"""The memory that each method takes, in matrices."""
_CANCELLED = (
    "the squarings of this exponential cancel, as the matrix is large and far from normal, so it "
    "may have lost digits"
)
_DRIFTED = "the matrix is so large that its exponential may have no correct digit"


def expm(a: Any, *, block: int | None = None) -> Array:
    """The exponential of a matrix, or of each matrix of a stack.

    Lazy on a Dask array. A matrix that holds NaN or infinity gives NaN, and affects no other.
    So does one of such a norm, beyond about 10^25, that no digit of its exponential can be found.
    One matrix that is too large for a worker's device is spread over all of them, and is computed
    at once.

    Parameters
    ----------
    a : (..., n, n)
    block
        The width of the block columns. Giving it spreads one matrix, however small it is.

    Returns
    -------
    (..., n, n)

    References
    ----------
    Al-Mohy and Higham, "A new scaling and squaring algorithm for the matrix exponential",
    SIAM J. Matrix Anal. Appl. 31, 2009, for the choice of scaling.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.expm([[[0, 1], [0, 0]], [[0, 2], [0, 0]]])[1]
    array([[1., 2.],
           [0., 1.]])
    """
    a, block = square_stack(a, "a"), check_block(block)
    if a.ndim > 2 or not a.size:
        return expm_of_each(a)
    context, flops = Context.of(a, block=block), NOMINAL_PRODUCTS * 2 * len(a) ** 3
    resources = context.executor.resources()
    fits = a.size * context.dtype.itemsize * _ON_ONE_DEVICE <= resources.capacity
    if fits and not context.spread:
        if not may_gain(int8 := int8_setting(), resources.backend, context.dtype, len(a) ** 3):
            return expm_of_each(a)
        options = int8, resources.capacity
        return lazily_over_stack(_on_one_device, [a], *options, result=a.shape, flops=flops)
    cost = Cost(a.shape, _ON_A_GRID, flops, "everywhere")
    (e,), trouble, _ = context.run("expm", _exponential, a, cost=cost, results=[Result(a.shape)])
    if trouble:
        warn(
            f"{trouble}; on one device, mg.expm would redo it in higher precision",
            IllConditionedWarning,
        )
    return e


@named("expm")
def _on_one_device(chunk: Chunk, int8: Int8Setting, capacity: int, a: Array) -> Array:
    """A grid's products can be done in integers, but only the backend redoes unstable squarings."""
    grid = Grid.alone(chunk.backend, a.shape, a.dtype, int8, capacity)
    if powers_gain(grid, a, _ON_A_GRID):
        # A grid is column-major, so the transpose's exponential is ours in row-major order.
        output = _exponential(grid, Chunked.replicated(a.T))
        if not output.note:
            note_int8_share(grid.counter.int8_flops / grid.counter.flops)
            (e,) = cast(list[DistributedMatrix], output.results)
            return chunk.backend.xp.ascontiguousarray(e.array(e.slabs[0]).T)
        del output
    return exponentials(chunk, a)


def _exponential(grid: Grid, given: Tiled) -> Output:
    """The note says what went wrong in the squarings, if anything did."""
    n, shape = given.shape[0], given.shape
    a = combine(grid, shape, Term(given))
    sizes = measure(a)
    if not sizes.are_finite:
        for slab in a.slabs:
            a.array(slab, write=True)[...] = np.nan
        return Output([a])
    f, squarings = _polynomial(a, sizes.largest.max().astype(np.finfo(grid.dtype).dtype))
    del a

    # E = F + H, where H is diagonal, and holds a column's 1 until that entry is far from it.
    held, mirrored, drift = np.ones(n), [], taylor.Drift(float(np.finfo(grid.dtype).eps))
    watched = squarings >= taylor.WATCHED_SQUARINGS or sizes.largest.max() > taylor.WATCHED_ENTRY
    for left in range(squarings, -1, -1):
        released = held * (abs(diagonal := diagonal_of(f)) > 0.5)
        is_near_identity = held.all() and not released.any()
        if watched or not (left and is_near_identity):
            whole = combine(grid, shape, Term(f), diagonal=held)
        if watched:
            mirrored.append(_mirrored_sum(whole))
        if not left:
            break
        with np.errstate(all="ignore"):
            drift.observe(diagonal + held, held - released)
        if released.any():
            f, held = combine(grid, shape, Term(f), diagonal=released), held - released
        # E^2 - H = E F + F H = F F + 2 F if H = I. Factors without the 1s suit integers.
        first, scale = (f, 2.0) if is_near_identity else (whole, held)
        f = combine(grid, shape, Term(product(grid, first, f)), Term(f, scale))
        del first
    if drift.lost:
        return Output([whole], _DRIFTED)
    unstable = watched and taylor.is_unstable(np.array(mirrored)[:, None], n)[0]
    return Output([whole], _CANCELLED if unstable else None)


def _polynomial(a: DistributedMatrix, largest: Array) -> tuple[DistributedMatrix, int]:
    """Return exp(A / 2^s) - I, and s."""
    grid = a.grid
    for excess in (0, int(taylor.excess_exponent(largest, len(a)))):
        powers = [combine(grid, a.shape, Term(a, 2.0**-excess)) if excess else a]
        for _ in range(3):
            powers.append(product(grid, powers[-1], powers[0]))
        if math.isfinite(norm := measure(powers[3]).frobenius):
            break
    norm8 = np.float64(norm) ** 2
    halvings = int(taylor.halvings_for(norm8, taylor.polynomial(grid.dtype).radius))
    degree = taylor.least_degree(norm8, grid.dtype)

    def term(power: int, k: int) -> Term:
        return Term(powers[power - 1], 2.0 ** (-halvings * power) / math.factorial(k + power))

    # This is Horner's rule in X^4. Each constant multiplies X^4 apart, to keep the factors even.
    powers[3] = combine(grid, a.shape, Term(powers[3], 2.0 ** (-4 * halvings)))
    higher: list[Term] = []
    for k in range(degree - 4, -1, -4):
        fourth = Term(powers[3], 1 / math.factorial(k + 4))
        f = combine(grid, a.shape, *higher, fourth, term(3, k), term(2, k), term(1, k))
        higher = [Term(product(grid, f, powers[3]))] if k else []
    return f, excess + halvings


def _mirrored_sum(e: DistributedMatrix) -> float:
    """Return the sum of |E[i, j] E[j, i]|."""
    mirror, total = combine(e.grid, e.distribution, Term(e, trans="T")), np.zeros(1)
    with np.errstate(all="ignore"):
        for own, other in zip(e.slabs, mirror.slabs, strict=True):
            total += e.backend.sizes(e.array(own).T * mirror.array(other).T)[0].sum()
    return float(e.grid.world.allreduce(total)[0])
