"""QR of a tall matrix where its rows lie (Demmel and others, SIAM J. Sci. Comput. 34, 2012).

Each run of rows is factored on its rank. The triangles, stacked, are a shorter tall matrix, which
is factored in the same way. Q is the product of these levels, each of them block diagonal.
"""

from __future__ import annotations

from typing import NamedTuple

from multigpu.backend.entries import copied
from multigpu.backend.protocol import UPPER
from multigpu.dense.blas.combination import load
from multigpu.dense.blas.measures import made_safe
from multigpu.dense.blas.sweeps import Sweep
from multigpu.dense.factorizations.householder import thin_qr
from multigpu.dense.factorizations.triangles import Summary, Triangles
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Axis, Distribution, rows_as_they_lie
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.runtime.data.regions import even_sizes
from multigpu.runtime.execution.placement import LOPSIDED

_WIDEST = 4096
_CHILDREN = 8
_SMALL_BYTES = 2**27
"""Neighbouring chunks on one rank are joined up to this size, since each leaf has a fixed cost."""


def is_tall(shape: tuple[int, int], block: int | None) -> bool:
    """With a block, only a matrix of one block column is tall, since nothing else spreads it."""
    return 0 < shape[1] <= min(block or _WIDEST, shape[0] // LOPSIDED)


class Tree(NamedTuple):
    """A QR factorization. Each level holds its diagonal blocks, one above the other."""

    levels: list[DistributedMatrix]
    triangle: Triangles

    @classmethod
    def of(cls, grid: Grid, a: Tiled, name: str = "a") -> Tree:
        levels, n, shift = list[DistributedMatrix](), a.shape[1], 0
        while not levels or len(levels[-1].rows.owners) > 1:
            level = _by_rows(grid, _leaves(grid, a, n * (_CHILDREN if levels else 2)), n)
            with grid.task("qr", "load", nbytes=2 * level.nbytes):
                shift += made_safe(level, float(load(a, name, level).max(initial=0)))[1]
            a = stacked = _by_rows(grid, _squares(level), n)
            for leaf, top in zip(level.slabs, stacked.slabs, strict=True):
                with grid.task("qr", "leaf"):
                    q, r = thin_qr(grid.backend, rows := level.array(leaf, write=True))
                    if not grid.paged:
                        leaf.device = q
                    elif q is not rows:  # The pager's own arrays are ordered with its copies.
                        grid.backend.copy(q, out=rows)
                    grid.backend.copy(r, out=stacked.array(top, write=True))
            levels.append(level)
        last = Triangles.as_given(grid, a, UPPER, Sweep(lower=False), operation="qr")
        summary = last.summary._replace(shift=shift + last.summary.shift)
        return cls(levels, last._replace(summary=summary))

    @property
    def summary(self) -> Summary:
        return self.triangle.summary

    def q(self) -> DistributedMatrix:
        *lower, q = self.levels
        for level in reversed(lower):
            q = _times(level, q, "Q", adjoint=False)
        return q

    def times(self, c: Tiled, name: str, *, adjoint: bool) -> DistributedMatrix:
        """Return Q c or Q^H c."""
        for level in self.levels if adjoint else reversed(self.levels):
            c = x = _times(level, c, name, adjoint=adjoint)
        return x


def _leaves(grid: Grid, a: Tiled, least: int) -> Axis:
    """Cut the rows into runs of at least `least`, which move as little as they can."""
    n, row_bytes = a.shape[1], a.shape[1] * grid.dtype.itemsize
    lying = rows_as_they_lie(grid.placement, a.tiling(), a.shape[0] * row_bytes)
    most = max(2 * least, grid.placement.capacity // (8 * row_bytes))
    small, runs = min(most, _SMALL_BYTES // row_bytes), list[tuple[int, int]]()
    for rows, rank in zip(lying.sizes, lying.owners, strict=True):
        for height in even_sizes(rows, -(-rows // most)):
            before, owner = runs[-1] if runs else (most, -1)
            too_short = height < n or before < least
            if runs and (too_short or (owner == rank and before + height <= small)):
                runs[-1] = before + height, owner if before >= height else rank
            else:
                runs.append((height, rank))
    return Axis.of([height for height, _ in runs], [rank for _, rank in runs], grid.size)


def _squares(level: DistributedMatrix) -> Axis:
    return Axis.of([level.shape[1]] * len(level.rows.owners), level.rows.owners, level.rows.parts)


def _by_rows(grid: Grid, rows: Axis, columns: int) -> DistributedMatrix:
    return DistributedMatrix.empty(grid, Distribution.of_rows(rows, columns))


def _times(level: DistributedMatrix, c: Tiled, name: str, *, adjoint: bool) -> DistributedMatrix:
    grid, axes = level.grid, (level.rows, _squares(level))
    given, out = (_by_rows(grid, rows, c.shape[1]) for rows in axes[:: 1 if adjoint else -1])
    load(c, name, given)
    with grid.task("apply_q", "times"):
        for leaf, x, y in zip(level.slabs, given.slabs, out.slabs, strict=True):
            q = level.array(leaf)
            q = q if q.dtype == grid.dtype else copied(grid.backend, q, grid.dtype)
            result = out.array(y, write=True)
            grid.backend.gemm(1, q, given.array(x), 0, result, trans_a="C" if adjoint else "N")
    return out
