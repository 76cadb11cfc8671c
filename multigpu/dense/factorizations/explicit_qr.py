"""A QR factorization whose Q is a plain matrix, as a saved one's is."""

from __future__ import annotations

from typing import NamedTuple

from multigpu.backend.protocol import UPPER
from multigpu.dense.blas.measures import checked_copy
from multigpu.dense.blas.product import product
from multigpu.dense.blas.sweeps import Sweep
from multigpu.dense.factorizations.triangles import Summary, Triangles
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled


class Explicit(NamedTuple):
    columns: DistributedMatrix
    triangle: Triangles

    @classmethod
    def of(cls, grid: Grid, q: Tiled, r: Tiled) -> Explicit:
        triangle = Triangles.as_given(grid, r, UPPER, Sweep(lower=False), "R", operation="load")
        return cls(checked_copy(grid, q, "Q"), triangle)

    @property
    def summary(self) -> Summary:
        return self.triangle.summary

    def q(self) -> DistributedMatrix:
        return self.columns

    def times(self, c: Tiled, name: str, *, adjoint: bool) -> DistributedMatrix:
        """Return Q c or Q^H c."""
        grid = self.columns.grid
        return product(
            grid, self.columns, checked_copy(grid, c, name), ("C" if adjoint else "N", "N")
        )
