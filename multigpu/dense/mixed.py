"""Solving in double precision with a factor in single precision, made on TF32 tensor cores."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.dense.cholesky import CHOLESKY
from multigpu.dense.columns import Column, conjugated
from multigpu.dense.lu import PIVOTED_LU
from multigpu.dense.measures import Mirror, in_range, read
from multigpu.dense.refinement import refine
from multigpu.dense.schedule import Method
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import CHOLESKY_SWEEPS, lu_sweeps

MIRRORS: dict[str, Mirror | None] = {"gen": None, "pos": "C", "her": "C", "sym": "T"}


def _roughly(function: Callable[..., None], backend: Backend, *columns: Column) -> None:
    with backend.roughly():
        function(backend, *columns)


def _rough(method: Method) -> Method:
    return method._replace(
        factor_panel=partial(_roughly, method.factor_panel),
        apply_panel=partial(_roughly, method.apply_panel),
        blocked_from=12288,
    )


def _apply_cholesky_panel(backend: Backend, panel: Column, column: Column) -> None:
    # A[j:, j] -= L[j:, k] L[j, k]^H, as one product, for cuBLAS has no TF32 for Hermitian updates;
    # and from a transposed copy, since TF32 is fastest where the sum runs along memory.
    adjoint = conjugated(backend, panel.rows(column.start).T)
    top = adjoint[:, : column.stop - column.start]
    backend.gemm(adjoint, top, trans_a="C", out=column.rows(column.start))


def pays(on: Setting, b: Array) -> bool:
    """Each step of refinement multiplies the matrix by all the right-hand sides."""
    few = b.ndim <= 2 and 0 < b.size <= len(b) * max(16, len(b) // 32)
    return few and np.finfo(on.dtype).bits == 64


def solve_mixed(on: Setting, kind: str, given: Array, b: Array) -> Array | None:
    """The solution for a vector or a matrix, or None if it takes a factor in double precision."""
    a, single = (
        in_range(on, read(on, given, MIRRORS[kind])),
        np.dtype("F" if on.dtype.kind == "c" else "f"),
    )
    method, sweeps = (
        (CHOLESKY._replace(apply_panel=_apply_cholesky_panel), CHOLESKY_SWEEPS)
        if kind == "pos"
        else (PIVOTED_LU, lu_sweeps())
    )
    try:
        with closing(Stored.factor(on._replace(dtype=single), _rough(method), a.array)) as factor:

            def solve(r: Array) -> Array:
                return factor.sweep(sweeps, r, factor.sides("b", r, len(r))._replace(dtype=single))[
                    0
                ]

            return refine(on, a, b, solve, probe=True)
    except np.linalg.LinAlgError:  # rounding may have caused it
        return None
