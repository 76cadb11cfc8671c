"""A block-cyclic matrix whose tiles are one array on each rank, as in ScaLAPACK."""

from __future__ import annotations

import math

from multigpu.backend.entries import drop_imaginary_diagonal, scales_for
from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, WHOLE, Array, Band
from multigpu.dense.blas.combination import add, shift
from multigpu.dense.blas.measures import measure
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.paging import Slab
from multigpu.dense.matrix.redistribution import Term, Tiled


def contiguous(grid: Grid, shape: tuple[int, int], block: int) -> DistributedMatrix:
    """Allocate zeros. Such a matrix cannot be paged."""
    distribution = Distribution.cyclic(shape, block, grid.placement.grid)
    q, p = divmod(grid.rank, distribution.rows.parts)
    height, width = distribution.rows.local(shape[0], p), distribution.columns.local(shape[1], q)
    slab = Slab(slice(0, height), slice(0, width), grid.backend.empty(height, width, grid.dtype))
    grid.backend.zero(slab.device)
    return DistributedMatrix(grid, distribution, grid.dtype, ([0, height], [0, width]), [slab])


def contiguous_copy(
    grid: Grid,
    given: Tiled,
    block: int,
    band: Band = WHOLE,
    *,
    mirrored: bool = False,
    name: str = "a",
) -> tuple[DistributedMatrix, float]:
    """Return a checked copy of `band`, and the power of two by which it was brought into range.

    A lower triangle is that of a Hermitian matrix, and may be `mirrored` into the upper.
    """
    a = contiguous(grid, given.shape, block)
    with grid.task("load", "load", nbytes=2 * a.nbytes):
        add(Term(given, band=band), a)
        for square in a.diagonal_blocks() if band == LOWER else ():
            drop_imaginary_diagonal(grid.backend, a.view(*square, write=True))
        scale = float(scales_for(measure(a, name, band).largest.max(), grid.dtype))
        shift(a, round(math.log2(scale)))
        if mirrored:
            add(Term(a, trans="C", band=STRICTLY_UPPER), a)
    return a, scale


class Corner:
    """This rank's entries of a contiguous matrix, from row and column `start` on.

    `rows` and `columns` are their indices in that corner, on the device. The vectors that its
    methods take and give are whole, and the same on every rank.
    """

    def __init__(self, a: DistributedMatrix, start: int = 0) -> None:
        self._grid, self.shape = a.grid, (a.shape[0] - start, a.shape[1] - start)
        self.array = a.slabs[0].device[a.rows.local(start, a.p) :, a.columns.local(start, a.q) :]
        own = a.rows.indices(a.p, start) - start, a.columns.indices(a.q, start) - start
        self.rows, self.columns = map(a.backend.asarray, own)
        self._on_host = own

    def _sides(self, adjoint: bool) -> tuple[Array, Array]:
        return (self.columns, self.rows) if adjoint else (self.rows, self.columns)

    def _own(self, x: Array, indices: Array) -> Array:
        return x if len(indices) == len(x) else x.T.take(indices, axis=1).T

    def _summed(self, part: Array, adjoint: bool, columns: slice, width: int) -> Array:
        grid, rows = self._grid, self._sides(adjoint)[0]
        out = grid.backend.xp.zeros((self.shape[adjoint], width), part.dtype, order="F")
        out[rows, columns] = part
        return grid.world.allreduce(out)

    def times(self, x: Array, *, adjoint: bool = False) -> Array:
        """Return A x or A^H x, for a few column-major vectors."""
        backend, (rows, columns) = self._grid.backend, self._sides(adjoint)
        part = backend.packed(len(rows), x.shape[1], x.dtype)
        backend.gemm(1, self.array, self._own(x, columns), 0, part, trans_a="C" if adjoint else "N")
        return (
            part if self._grid.size == 1 else self._summed(part, adjoint, slice(None), x.shape[1])
        )

    def first_columns(self, width: int, *, adjoint: bool = False) -> Array:
        """Return those of A or of A^H. They must lie within one block."""
        own = self._on_host[not adjoint]
        count = int((own[:width] < width).sum())
        part = self.array[:count].conj().T if adjoint else self.array[:, :count]
        return self._summed(part, adjoint, slice(count), width)

    def set_first_columns(self, x: Array, *, adjoint: bool = False) -> None:
        count = int((self._on_host[not adjoint][: x.shape[1]] < x.shape[1]).sum())
        part = self._own(x[:, :count], self._sides(adjoint)[0])
        if adjoint:
            self.array[:count] = part.conj().T
        else:
            self.array.T[:count] = part.T

    def subtract(self, x: Array, y: Array) -> None:
        """A -= x y^H"""
        left, right = self._own(x, self.rows), self._own(y, self.columns)
        self._grid.backend.gemm(-1, left, right, 1, self.array, trans_b="C")
