"""A preconditioner's factors, from one worker's diagonal block."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from multigpu.backend.exponents import shifted
from multigpu.backend.protocol import Array, Backend
from multigpu.backend.reducing import first_true, nearby
from multigpu.backend.sparse_protocol import Csr
from multigpu.errors import NotPositiveDefiniteError, SingularMatrixError, out_of_range
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.block import Block
from multigpu.sparse.operators.rank import Precondition, Rank
from multigpu.sparse.preconditioners.colouring import Coloured, Order
from multigpu.sparse.preconditioners.prepared import Triangle, exponent_for

_SHIFTS = 0.0, *(1e-3 * 2**k for k in range(40))
"""The shifts to try. Well before the last, the matrix is diagonally dominant, so IC(0) exists."""


@dataclass
class Factors(DevicePayload):
    """One block of a preconditioner M: the triangles of M = L U, those by colour, or a diagonal."""

    triangles: tuple[Triangle, ...] = ()
    diagonal: Array = None
    shift: float = 0
    exponent: int = 0
    """These are the factors of M times 2 to this power."""
    coloured: Coloured | None = None

    def arrays(self) -> Iterable[Array]:
        if self.coloured:
            return self.coloured.arrays()
        return [x for t in self.triangles for x in t.arrays()] or [self.diagonal]

    def prepare(self, rank: Rank) -> Precondition:
        both = (self.coloured.lower, self.coloured.upper) if self.coloured else ()
        entries = sum(len(a.data) for a in (*both, *(t.matrix for t in self.triangles)))

        def precondition(r: Array, out: Array) -> None:
            rank.count(2 * entries * r.size // max(len(r), 1))
            self.solve(rank.backend, r, out)

        return precondition

    def may_be_definite(self) -> bool:
        """Whether all pivots are positive, as those of a positive definite matrix are."""
        pivots = csr.diagonal(self.triangles[1].matrix) if self.triangles else self.diagonal
        return first_true((self.coloured.inverse if self.coloured else pivots).real <= 0) is None

    def solve(self, backend: Backend, r: Array, out: Array) -> None:
        r = shifted(backend.xp, r, self.exponent)
        if self.coloured:
            self.coloured.solve(backend, r, out)
            return
        if not self.triangles:
            with np.errstate(all="ignore"):
                backend.xp.divide(r, self.diagonal[:, None] if r.ndim == 2 else self.diagonal, out)
            return
        (lower, upper), y = self.triangles, backend.xp.empty_like(r)
        lower.solve(backend, r, y)
        upper.solve(backend, y, out)


class ZeroPivotError(SingularMatrixError):
    """The preconditioner met a zero pivot, although the matrix itself may be nonsingular."""

    def __str__(self) -> str:
        return (
            f"the preconditioner meets a zero pivot at row {self.index}; reorder the rows so that "
            "the diagonal is large, or use ilu0 with a boost"
        )


class BreakdownError(NotPositiveDefiniteError):
    """IC(0) broke down, although the matrix itself may be positive definite."""

    def __str__(self) -> str:
        return (
            f"IC(0) meets a pivot that is not positive at row {self.index}; if the diagonal is "
            "positive, pass a larger shift or shift='auto', and otherwise use ilu0"
        )


def _in_range(backend: Backend, a: Csr) -> tuple[Csr, int]:
    exponent = exponent_for(a.data)
    return a._replace(data=shifted(backend.xp, a.data, exponent)), exponent


def _with_diagonal(backend: Backend, a: Csr) -> Csr:
    return backend.sparse.add(a, csr.identity(backend.xp, a.height, 0, a.dtype))


@named("jacobi")
def jacobi(backend: Backend, block: Block, earlier: Factors | None) -> Factors:
    block.check_finite("A")
    diagonal = csr.diagonal(block.split()[0])
    if (row := first_true(diagonal == 0)) is not None:
        raise ZeroPivotError(block.rows[row])
    exponent = exponent_for(diagonal)
    return Factors(diagonal=shifted(backend.xp, diagonal, exponent), exponent=exponent)


@named("ilu0")
def ilu0(
    backend: Backend, block: Block, earlier: Factors | None, by_colour: bool, boost: float | None
) -> Factors:
    block.check_finite("A")
    own, exponent = _in_range(backend, block.split()[0])
    a, boost = _with_diagonal(backend, own), boost and float(np.ldexp(boost, exponent))
    order, a = _ordered(backend, a, earlier) if by_colour else (None, a)
    a, rows = a._replace(data=backend.sparse.ilu0(a, boost)), csr.rows_of(a)
    on_diagonal = a.indices == rows
    if boost:  # cuSPARSE boosts only the pivots that it divides by.
        a.data[on_diagonal & (abs(a.data) <= boost)] = boost
    if (at := first_true((on_diagonal & (a.data == 0)) | ~np.isfinite(a.data))) is not None:
        raise out_of_range() if a.data[at] else ZeroPivotError(_row(block, order, rows[at]))
    if order:
        return Factors(exponent=exponent, coloured=Coloured.of(order, a))
    upper = csr.select(a, a.indices >= rows)
    a.data[csr.selector(backend.xp, on_diagonal)] = 1
    return _factors(backend, csr.select(a, a.indices <= rows), upper, earlier, 0, exponent)


@named("ic0")
def ic0(
    backend: Backend, block: Block, earlier: Factors | None, by_colour: bool, shift: float | None
) -> Factors:
    """Factor A + shift diag(A). If `shift` is None, use the least of `_SHIFTS` that works.

    ILU(0) of a Hermitian matrix is L (D L^H), whose pivots D show plainly where it breaks down.
    """
    block.lower_triangle().check_finite("A")
    own = block.split()[0]
    own, exponent = _in_range(backend, csr.select(own, own.indices <= csr.rows_of(own)))
    below = csr.select(own, own.indices < csr.rows_of(own))
    above = csr.adjoint(backend, below)
    a = _with_diagonal(backend, backend.sparse.add(below, above))
    order, a = _ordered(backend, a, earlier) if by_colour else (None, a)
    rows, diagonal = csr.rows_of(a), csr.diagonal(own).real[order.rows if order else ...]
    on_diagonal, (given,) = csr.selector(backend.xp, a.indices == rows), nearby(diagonal)
    noise = given * np.finfo(a.dtype).eps
    if (row := first_true(given <= 0)) is not None and shift is None:
        raise BreakdownError(_row(block, order, row))

    for tried in _SHIFTS if shift is None else [shift]:
        a.data[on_diagonal] = diagonal * (1 + tried)
        data = backend.sparse.ilu0(a, None)
        (pivots,) = nearby(data[on_diagonal].real)
        if (row := first_true(~((pivots > abs(noise)) & np.isfinite(pivots)))) is None:
            break
    else:
        raise BreakdownError(_row(block, order, row or 0))
    if order:
        data[on_diagonal] = backend.asarray(pivots)
        coloured = Coloured.of(order, a._replace(data=data))
        return Factors(shift=tried, exponent=exponent, coloured=coloured)
    data[on_diagonal] = 1
    lower = csr.select(a._replace(data=data), a.indices <= rows)
    lower = lower._replace(data=lower.data * backend.asarray(np.sqrt(pivots))[lower.indices])
    upper = csr.adjoint(backend, lower)
    return _factors(backend, lower, upper, earlier, tried, exponent)


def _ordered(backend: Backend, a: Csr, earlier: Factors | None) -> tuple[Order, Csr]:
    order = earlier.coloured.order if earlier and earlier.coloured else Order.by_colour(backend, a)
    return order, order.permuted(backend, a)


def _row(block: Block, order: Order | None, place: Any) -> int:
    return block.rows[int(order.rows[place] if order else place)]


def _factors(
    backend: Backend, lower: Csr, upper: Csr, earlier: Factors | None, shift: float, exponent: int
) -> Factors:
    triangles = Triangle(lower, True), Triangle(upper, False)
    for triangle, before in zip_longest(triangles, earlier.triangles if earlier else ()):
        triangle.analyse(backend, before)
    return Factors(triangles, shift=shift, exponent=exponent)
