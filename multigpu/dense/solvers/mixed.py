"""Solving in double precision with a factor in single precision, made on TF32 tensor cores."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.dense.blas.measures import (
    Mirror,
    in_range,
    read,
)
from multigpu.dense.factorizations import cholesky, lu
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.dense.solvers.refinement import refine

MIRRORS: dict[str, Mirror | None] = {"gen": None, "pos": "C", "her": "C", "sym": "T"}


def pays(dtype: DType, b: Array) -> bool:
    """Each step of refinement multiplies the matrix by all the right-hand sides."""
    few = b.ndim <= 2 and 0 < b.size <= len(b) * max(16, len(b) // 32)
    return few and np.finfo(dtype).bits == 64


def solve_mixed(grid: Grid, kind: str, given: Tiled, b: Tiled) -> DistributedMatrix | None:
    """Return the solution, or None if it takes a factor in double precision."""
    a = in_range(read(grid, given, MIRRORS[kind]))
    single = np.dtype("F" if grid.dtype.kind == "c" else "f")
    try:
        with grid.backend.roughly():
            factor = (cholesky.factor if kind == "pos" else lu.factor)(grid, a.matrix, single)
        return refine(a, b, lambda r: factor.solve(r, single)[0], probe=True)
    except np.linalg.LinAlgError:  # Rounding may have caused it.
        return None
