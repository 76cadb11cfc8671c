"""A = L D op(L), with whole blocks on the diagonal of D, and pivoting only inside them.

op is the transpose or the conjugate transpose. A factored column holds the LU factors of its block
of D above its part of L. Its extra is that block itself.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.entries import conjugate_in_place, conjugated, copied, drop_imaginary_diagonal
from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, Array, Backend
from multigpu.backend.select import to_host
from multigpu.dense.blas.measures import Mirror, diagonal_of
from multigpu.dense.blas.panels import (
    Panel,
    broadcast_mirror,
    broadcast_panel,
    extra_of,
    extras_for,
    panel_of,
)
from multigpu.dense.blas.steps import Piece, Step, factorization_steps, panels_of
from multigpu.dense.blas.sweeps import Sweep
from multigpu.dense.factorizations.triangles import Triangles, factored
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.errors import SingularMatrixError


def factor(grid: Grid, given: Tiled, mirror: Mirror) -> tuple[Triangles, DistributedMatrix]:
    """Return the factor, and the blocks of D. Raises if one of those is singular."""
    a, summary, (blocks, pivots) = factored(
        grid, "ldl", given, LOWER, partial(factor_in_place, mirror)
    )
    sweeps = _BlockSweep(lower=True, pivots=pivots), _BlockSweep(lower=True, trans=mirror)
    return Triangles(a, summary._replace(diagonal=diagonal_of(a), pivots=pivots), sweeps), blocks


def factor_in_place(mirror: Mirror, a: DistributedMatrix) -> tuple[DistributedMatrix, Array]:
    """Return the blocks of D, and the pivots within them."""
    blocks, pivots = extras_for(a, squares=1), np.arange(len(a))
    for step in factorization_steps(a, "ldl", lower=True, extras=blocks):
        k = step.span
        # D[k] = A[k, k], and L[k+1:, k] = A[k+1:, k] D[k]^-1
        step.factor(partial(_factor_panel, mirror, blocks, pivots))
        with step.task("broadcast"):
            a.grid.world.broadcast(pivots[k], a.rank_of(k.start, k.start))
            left = broadcast_panel(a, k, extras=blocks, below=step.trailing.start)
            right = broadcast_mirror(a, left, step.trailing, mirror)
        # A[k+1:, k+1:] -= L[k+1:, k] D[k] op(L[k+1:, k])
        step.update(partial(_update, left, right))
    return blocks, pivots


def _factor_panel(mirror: Mirror, blocks: DistributedMatrix, pivots: Array, step: Step) -> None:
    span, backend = step.span, step.a.backend
    panel = panel_of(step.a, span, extras=blocks, write=True)
    block, width = panel.diagonal, span.stop - span.start

    def factor_diagonal() -> None:
        pivots[span] = span.start + backend.getrf(block)
        if (zeros := np.flatnonzero(to_host(block.diagonal()) == 0)).size:
            raise SingularMatrixError(span.start + zeros[0])

    if panel.has_diagonal:
        whole = copied(backend, block, band=LOWER)
        backend.add(block.T, out=whole, scale=1, band=STRICTLY_UPPER, conjugate=mirror == "C")
        if mirror == "C":
            drop_imaginary_diagonal(backend, whole)
        backend.copy(whole, out=block)
    backend.copy(panel.to_column(block, width), out=panel.extra)
    step.attempt(factor_diagonal)
    lu = panel.to_column(block, width)
    panel.column.broadcast(pivots[span], panel.root)
    transposed = (conjugated if mirror == "C" else copied)(backend, panel.rest.T)
    _divide(backend, lu, pivots[span] - span.start, transposed)
    backend.copy(transposed.T, out=panel.rest)
    if mirror == "C":
        conjugate_in_place(backend, panel.rest)


def _update(left: Panel, right: dict[int, Array], x: Array, piece: Piece, prepared: None) -> None:
    backend, top = left.backend, right[piece.columns.start]
    backend.gemm(1, left.extra, top, 0, scaled := backend.empty(len(top), x.shape[1], x.dtype))
    backend.gemm(-1, left.rest[piece.rows.start - left.beside_rest.start :], scaled, 1, x)


def _divide(backend: Backend, lu: Array, pivots: Array, x: Array) -> None:
    """x = D[k]^-1 x"""
    swapped = backend.xp.empty(x.shape, x.dtype)
    backend.take_rows(x, backend.asarray(row_order(pivots, len(x))), out=swapped)
    backend.copy(swapped, out=x)
    backend.trsm(lu, x, lower=True, unit=True)
    backend.trsm(lu, x, lower=False)


@dataclass(frozen=True)
class _BlockSweep(Sweep):
    """x = D^-1 L^-1 x for "N", and otherwise x = op(L)^-1 x."""

    pivots: Array = field(default=None, compare=False)

    def divide(self, panel: Panel, x_k: Array) -> None:
        """The diagonal blocks of L are identities."""

    def apply(self, panel: Panel, x: Array, piece: Piece | None, x_k: Array) -> None:
        super().apply(panel, x, piece, x_k)
        if self.trans == "N" and panel.has_diagonal:
            own = self.pivots[panel.span] - panel.span.start
            _divide(panel.backend, panel.diagonal, own, x[panel.beside_diagonal])


def negative_eigenvalues(a: DistributedMatrix, blocks: DistributedMatrix) -> int:
    """Count those of a Hermitian D, which by Sylvester's law are as many as the matrix has."""
    negative = 0
    for span in panels_of(a):
        if a.rank_of(span.start, span.start) == a.grid.rank:
            block = extra_of(blocks, span).T.copy()[None].swapaxes(1, 2)
            negative += int((to_host(a.backend.eigh_stack(block, vectors=False)) < 0).sum())
    return int(a.grid.world.allreduce(np.array([negative]))[0])
