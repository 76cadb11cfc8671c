"""Factors as plain matrices, which know nothing of blocks or workers, and back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.exponents import shifts_for
from multigpu.backend.protocol import LOWER, STRICTLY_LOWER, UPPER, WHOLE, Array, Band
from multigpu.dense.blas.combination import add
from multigpu.dense.blas.measures import diagonal_of, measure
from multigpu.dense.context import Context
from multigpu.dense.cost import Cost
from multigpu.dense.factorizations import cholesky, lu
from multigpu.dense.factorizations.explicit_qr import Explicit
from multigpu.dense.factorizations.factor import Factor, keeping
from multigpu.dense.factorizations.indefinite import Indefinite
from multigpu.dense.factorizations.ldl import LDL
from multigpu.dense.factorizations.qr import QR
from multigpu.dense.factorizations.triangles import Summary, Triangles
from multigpu.dense.factorizations.tsqr import is_tall
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution, Tiling
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term
from multigpu.dense.run import Output
from multigpu.runtime.data.regions import Region

Read = Callable[[Region], Array]
"""Gives a region of a matrix on the host, in whichever process calls it."""


class SavedTriangles(NamedTuple):
    """Those of an LU factorization, or with `lower` alone, of Cholesky's."""

    shape: tuple[int, int]
    norm: float
    lower: Read
    upper: Read | None = None
    pivots: Array = None


def parts_of(factor: Factor) -> Iterator[tuple[str, Array]]:
    """Yield the named parts one at a time, since each is a copy."""
    if isinstance(factor, QR | lu.LU) and 0 < _norm_of(factor) < np.finfo(factor.dtype).tiny:
        raise ValueError(
            f"this matrix is so small that its saved factor would lose digits in {factor.dtype}; "
            "scale the matrix, and factor it again"
        )
    if isinstance(factor, QR):
        yield "Q", factor.Q
        yield "R", factor.R
    elif isinstance(factor, LDL):
        yield "A", factor._run("extract", _given, results=[factor.shape]).arrays[0]
        with nullcontext(factor._lu) if factor._lu else factor._with_pivoting() as pivoted:
            yield from parts_of(pivoted)
    elif isinstance(factor, cholesky.Cholesky | lu.LU):
        yield "L", factor.L
        if isinstance(factor, lu.LU):
            yield "U", factor.U
            yield "perm", factor.perm
        yield "norm", np.array(_norm_of(factor), np.float64)


def _norm_of(factor: Factor) -> float:
    """Return that of the caller's matrix, or the largest float if it is beyond that."""
    return min(factor._summary.norm * 2.0**-factor._summary.shift, sys.float_info.max)


def _given(grid: Grid, factored: Indefinite) -> Output:
    return Output([factored.given])


def facts_of(factor: LDL) -> tuple[bool, tuple[int, int, int] | None]:
    """Return whether it is Hermitian, and its inertia if that takes no eigenvalues."""
    known = factor._hermitian and (factor._inertia or factor._summary)
    return factor._hermitian, factor.inertia if known else None


def pivots_for(perm: Array, count: int) -> Array | None:
    """Return the `count` row swaps that give this order, if there are any."""
    order, place = list(range(len(perm))), list(range(len(perm)))
    if sorted(wanted := perm.tolist()) != order:
        return None
    pivots = np.empty(count, np.int32)
    for i in range(count):
        pivots[i] = j = place[wanted[i]]
        order[i], order[j] = order[j], order[i]
        place[order[i]], place[order[j]] = i, j
    return pivots if order == wanted else None


def lu_from(context: Context, parts: SavedTriangles) -> lu.LU:
    function, cost = partial(keeping, partial(_restored, parts)), Cost(parts.shape, 1, 0)
    return lu.LU.__new__(lu.LU)._make(context, "load", function, cost=cost)


def cholesky_from(context: Context, parts: SavedTriangles) -> cholesky.Cholesky:
    function, cost = partial(keeping, partial(_restored, parts)), Cost(parts.shape, 1 / 2, 0)
    return cholesky.Cholesky.__new__(cholesky.Cholesky)._make(context, "load", function, cost=cost)


def qr_from(context: Context, q: Array, r: Array) -> QR:
    shape = len(q), r.shape[1]
    tall = is_tall(shape, context.block)
    cost = Cost(shape, 1 if tall else 2, 0, "tall" if tall else "cubic")
    return QR.__new__(QR)._make(context, "load", partial(keeping, Explicit.of), q, r, cost=cost)


def ldl_from(
    context: Context,
    a: Array,
    parts: SavedTriangles,
    hermitian: bool,
    inertia: tuple[int, int, int] | None,
) -> LDL:
    keep = partial(keeping, partial(Indefinite.of, mirror="C" if hermitian else "T", factors=False))
    factor = LDL.__new__(LDL)._make(context, "load", keep, a, cost=Cost(a.shape, 1, 0))
    factor._hermitian, factor._inertia, factor._lu = hermitian, inertia, lu_from(context, parts)
    return factor


def _restored(parts: SavedTriangles, grid: Grid) -> Triangles:
    """Each rank reads its own tiles, so that nothing is in memory twice."""
    (m, n), k, placement = parts.shape, min(parts.shape), grid.placement
    distribution = Distribution.cyclic(parts.shape, placement.block, placement.grid)
    a = DistributedMatrix.empty(
        grid, distribution, zeroed=True, band=WHOLE if parts.upper else LOWER
    )

    def restore(read: Read, shape: tuple[int, int], band: Band, by: int) -> None:
        tiles = Chunked(Tiling.everywhere(shape), grid.dtype, lambda *region: read(region))
        add(Term(tiles, 2.0**by, band=band), a)

    # The entries are not known yet, so they are only ever raised.
    norm = min(parts.norm, sys.float_info.max)
    shift = max(0, int(shifts_for(norm, norm, grid.dtype)))
    with grid.task("load", "restore", nbytes=a.nbytes):
        if parts.upper:
            restore(parts.lower, (m, k), STRICTLY_LOWER, 0)
            restore(parts.upper, (k, n), UPPER, shift)
        else:
            restore(parts.lower, (m, k), LOWER, shift // 2)
    measure(a, "the saved factor", WHOLE if parts.upper else LOWER)
    summary = Summary(norm * 2.0**shift, diagonal_of(a), parts.pivots, shift)
    if parts.upper:
        return Triangles(a, summary, lu.SWEEPS, row_order(parts.pivots, m))
    return Triangles(a, summary, cholesky.SWEEPS)
