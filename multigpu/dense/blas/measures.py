"""The sizes of a distributed matrix, and a private copy of one that is in range."""

from __future__ import annotations

import math
import sys
from typing import Literal, NamedTuple

import numpy as np

from multigpu.backend.entries import IN_RANGE, drop_imaginary_diagonal, scales_for
from multigpu.backend.exponents import is_safe, shifts_for
from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, WHOLE, Array, Band
from multigpu.backend.select import to_host
from multigpu.dense.blas.combination import combine, refuse_not_finite, shift, smallest_of
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution, whole_columns
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled

Mirror = Literal["T", "C"]
"""How the upper triangle follows from the lower."""


class Sizes(NamedTuple):
    """The sizes of each column, on every rank's host. A sum is not finite if an entry is not."""

    sums: Array
    squares: Array
    largest: Array

    @property
    def are_finite(self) -> bool:
        """Whether all entries are. Finite ones can still overflow a sum."""
        return bool(np.isfinite(self.largest).all())

    @property
    def one_norm(self) -> float:
        return float(self.sums.max(initial=0))

    @property
    def frobenius(self) -> float:
        return math.sqrt(self.squares.sum())


def measure(a: DistributedMatrix, name: str | None = None, stored: Band = WHOLE) -> Sizes:
    """Return the columns' sizes. Given the matrix's `name`, refuse NaN and infinity."""
    totals, own = np.zeros((3, a.shape[1])), a.columns.indices(a.q)
    with a.grid.task("survey", "survey", nbytes=a.nbytes), np.errstate(all="ignore"):
        for slab in a.slabs:
            sizes, columns = a.backend.sizes(a.array(slab)), own[slab.columns]
            totals[:2, columns] += sizes[:2]
            totals[2, columns] = np.maximum(totals[2, columns], sizes[2])
        a.grid.world.allreduce(totals[:2])
        a.grid.world.allreduce(totals[2], largest=True)
    if name:
        refuse_not_finite(a, name, totals[0], stored)
    return Sizes(*totals)


def is_finite(a: DistributedMatrix) -> bool:
    return measure(a).are_finite


def made_safe(a: DistributedMatrix, norm: float) -> tuple[float, int]:
    """Shift a matrix of this 1-norm into the safe range. Return its new norm, and the shift."""
    if is_safe(norm, a.dtype):
        return norm, 0
    shift(a, by := int(shifts_for(norm, smallest_of(a).min(), a.dtype)))
    return min(measure(a).one_norm, sys.float_info.max), by


def checked_copy(grid: Grid, a: Tiled, name: str) -> DistributedMatrix:
    copy = combine(grid, grid.distribution(a.shape, a.tiling()), Term(a))
    measure(copy, name)
    return copy


def diagonal_of(a: DistributedMatrix) -> Array:
    """Return the diagonal on every rank's host."""
    out = np.zeros(min(a.shape), a.dtype)
    for rows, columns in a.diagonal_blocks():
        out[columns] = to_host(a.tile(rows, columns).diagonal())
    return a.grid.world.allreduce(out)


class Scaled(NamedTuple):
    """A private copy of a matrix, times `scale`."""

    matrix: DistributedMatrix
    scale: float
    sizes: Sizes


def read(
    grid: Grid,
    a: Tiled,
    mirror: Mirror | None = None,
    *,
    name: str = "a",
    into: Distribution | None = None,
) -> Scaled:
    """Return a checked copy, by default in whole columns.

    With `mirror`, only the lower triangle is read.
    """
    halves = Term(a, band=LOWER), Term(a, trans=mirror or "N", band=STRICTLY_UPPER)
    into = into or whole_columns(grid.placement, a.shape)
    copy = combine(grid, into, *(halves if mirror else [Term(a)]))
    for square in copy.diagonal_blocks() if mirror == "C" else ():
        drop_imaginary_diagonal(grid.backend, copy.view(*square, write=True))
    return Scaled(copy, 1, measure(copy, name))


def in_range(a: Scaled, within: int = IN_RANGE) -> Scaled:
    """Scale the matrix by a power of two. Entries far below the largest may underflow."""
    matrix = a.matrix
    if (scale := float(scales_for(a.sizes.largest.max(initial=0), matrix.dtype, within))) == 1:
        return a
    copy = combine(matrix.grid, matrix.distribution, Term(matrix, scale))
    return Scaled(copy, scale, measure(copy))
