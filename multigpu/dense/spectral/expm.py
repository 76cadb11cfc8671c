"""The matrix exponential. Across the workers it is the method of `taylor`, on their products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from multigpu.backend import taylor
from multigpu.backend.protocol import Array
from multigpu.batched.expm import NOMINAL_PRODUCTS, expm_of_each, square_stack
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import diagonal_of, measure
from multigpu.dense.blas.product import product
from multigpu.dense.checks import check_block
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.data.operands import is_dask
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
    if not (a.ndim == 2 and a.size and (block or is_dask(a))):
        return expm_of_each(a)
    context = Context.of(a, block=block)
    fits = a.size * context.dtype.itemsize * _ON_ONE_DEVICE <= context.executor.resources().capacity
    if fits and not context.spread:
        return expm_of_each(a)
    cost = Cost(a.shape, _ON_A_GRID, NOMINAL_PRODUCTS * 2 * len(a) ** 3, "everywhere")
    (e,), trouble, _ = context.run("expm", _exponential, a, cost=cost, results=[Result(a.shape)])
    if trouble:
        warn(
            f"{trouble}; on one device, mg.expm would redo it in higher precision",
            IllConditionedWarning,
        )
    return e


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
        whole = combine(grid, shape, Term(f), diagonal=held)
        if watched:
            mirrored.append(_mirrored_sum(whole))
        if not left:
            break
        released = held * (abs(diagonal := diagonal_of(f)) > 0.5)
        with np.errstate(all="ignore"):
            drift.observe(diagonal + held, held - released)
        if released.any():
            f, held = combine(grid, shape, Term(f), diagonal=released), held - released
        # E^2 - H = E F + F H
        f = combine(grid, shape, Term(product(grid, whole, f)), Term(f, held))
    if drift.lost:
        return Output([whole], _DRIFTED)
    unstable = watched and taylor.is_unstable(np.array(mirrored)[:, None], n)[0]
    return Output([whole], _CANCELLED if unstable else None)


def _polynomial(a: DistributedMatrix, largest: Array) -> tuple[DistributedMatrix, int]:
    """Return exp(A / 2^s) - I, and s."""
    grid = a.grid
    degree, radius = taylor.polynomial(grid.dtype)
    for excess in (0, int(taylor.excess_exponent(largest, len(a)))):
        powers = [combine(grid, a.shape, Term(a, 2.0**-excess)) if excess else a]
        for _ in range(3):
            powers.append(product(grid, powers[-1], powers[0]))
        if math.isfinite(norm := measure(powers[3]).frobenius):
            break
    halvings = int(taylor.halvings_for(np.float64(norm) ** 2, radius))

    def term(power: int, k: int) -> Term:
        return Term(powers[power - 1], 2.0 ** (-halvings * power) / math.factorial(k + power))

    # Horner's rule in X^4
    powers[3] = combine(grid, a.shape, Term(powers[3], 2.0 ** (-4 * halvings)))
    higher = Term(powers[3], 1 / math.factorial(degree))
    for k in range(degree - 4, -1, -4):
        constant = 1 / math.factorial(k) if k else None
        f = combine(grid, a.shape, higher, term(3, k), term(2, k), term(1, k), diagonal=constant)
        if k:
            higher = Term(product(grid, f, powers[3]))
    return f, excess + halvings


def _mirrored_sum(e: DistributedMatrix) -> float:
    """Return the sum of |E[i, j] E[j, i]|."""
    mirror, total = combine(e.grid, e.distribution, Term(e, trans="T")), np.zeros(1)
    with np.errstate(all="ignore"):
        for own, other in zip(e.slabs, mirror.slabs, strict=True):
            total += e.backend.sizes(e.array(own).T * mirror.array(other).T)[0].sum()
    return float(e.grid.world.allreduce(total)[0])
