"""Factors as plain matrices, which know nothing of blocks or workers, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.protocol import LOWER, WHOLE, Array, Backend
from multigpu.dense.cholesky import Cholesky
from multigpu.dense.columns import Column
from multigpu.dense.explicit_qr import Explicit
from multigpu.dense.extraction import Triangle
from multigpu.dense.factor import Factor
from multigpu.dense.indefinite import Indefinite
from multigpu.dense.ldl import LDL
from multigpu.dense.loading import Reading
from multigpu.dense.lu import LU
from multigpu.dense.qr import QR
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored
from multigpu.runtime.data.regions import Pieces, Region
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.layout import Layout
from multigpu.runtime.monitoring.telemetry import Work

Read = Callable[[Region], Array]
"""Gives a region of a matrix on the host, in whichever process calls it."""
Kind = TypeVar("Kind", bound=Factor[Any])


class Triangles(NamedTuple):
    """Those of an LU factorization, or with `lower` alone, of Cholesky's."""

    shape: tuple[int, int]
    norm: float
    lower: Read
    upper: Read | None = None
    pivots: Array = None


def parts_of(factor: Factor[Any]) -> Iterator[tuple[str, Array]]:
    """One at a time, since each is a copy."""
    if isinstance(factor, QR):
        yield "Q", factor.Q
        yield "R", factor.R
    elif isinstance(factor, LDL):
        with factor._stored.with_pivoting() as (a, pivoted):
            yield "A", a
            yield from _of_lu(pivoted)
    elif isinstance(factor, Cholesky):
        yield "L", factor.L
        yield "norm", _norm(factor._stored)
    else:
        yield from _of_lu(factor._stored)


def _of_lu(stored: Stored) -> Iterator[tuple[str, Array]]:
    pivots = stored.summary().pivots
    yield "L", stored.triangle(Triangle(lower=True, unit=True), pivots)
    yield "U", stored.triangle(Triangle(lower=False))
    yield "perm", row_order(pivots, stored.shape[0])
    yield "norm", _norm(stored)


def _norm(stored: Stored) -> Array:
    return np.array(stored.summary().norms.max(initial=0), np.float64)


def facts_of(factor: LDL) -> tuple[bool, tuple[int, int, int] | None]:
    """Whether it is Hermitian, and its inertia if that takes no eigenvalues."""
    known = factor._hermitian and (factor._inertia or factor._stored.is_quick())
    return factor._hermitian, factor.inertia if known else None


def pivots_for(perm: Array, count: int) -> Array | None:
    """The `count` row swaps that give this order, if there are any."""
    order, place = list(range(len(perm))), list(range(len(perm)))
    if sorted(wanted := perm.tolist()) != order:
        return None
    pivots = np.empty(count, np.int32)
    for i in range(count):
        pivots[i] = j = place[wanted[i]]
        order[i], order[j] = order[j], order[i]
        place[order[i]], place[order[j]] = i, j
    return pivots if order == wanted else None


def triangular_from(on: Setting, parts: Triangles) -> Cholesky | LU:
    stored = partial(_stored, on, parts)
    return _made(LU, stored) if parts.upper else _made(Cholesky, stored)


def qr_from(on: Setting, q: Array, r: Array) -> QR:
    factor = _made(QR, partial(Explicit, on, q, r))
    factor._triangle = None
    return factor


def ldl_from(
    on: Setting, a: Array, parts: Triangles, hermitian: bool, inertia: tuple[int, int, int] | None
) -> LDL:
    pivoted = partial(_stored, on, parts)
    factor = _made(LDL, lambda: Indefinite(on, a, "C" if hermitian else "T", pivoted=pivoted))
    factor._hermitian, factor._inertia = hermitian, inertia
    return factor


def _made(kind: type[Kind], restore: Callable[[], object]) -> Kind:
    factor = kind.__new__(kind)
    factor._make(restore, 0)
    return factor


def _stored(on: Setting, parts: Triangles) -> Stored:
    """Each block column is read by its owner, so that nothing is in memory twice."""
    reading = Reading("the saved factor", WHOLE if parts.upper else LOWER, on.dtype)

    def build(plan: Plan) -> Stored:
        layout = Layout.choose(
            parts.shape, plan.backend_name, plan.workers, on.block, wide_tail=False
        )
        if not all(parts.shape):
            return Stored(on.executor, layout, [], on.dtype)
        nbytes = partial(reading.nbytes, layout)
        plan.reserve(layout.needs(nbytes), at_once=2 * nbytes(0))
        columns = [
            plan.call(
                _restore, parts, reading, reading.region(layout, j),
                on=layout.owner(j), work=Work(bytes=nbytes(j)), movable=True,
            )
            for j in range(layout.count)
        ]  # fmt: skip
        return Stored(on.executor, layout, plan.finish(columns), on.dtype)

    return on.executor.run("load", build)


def _restore(backend: Backend, parts: Triangles, reading: Reading, region: Region) -> Column:
    (rows, own), diagonal = region, min(parts.shape)
    if parts.upper:
        entries = np.zeros((rows.stop, own.stop - own.start), reading.dtype)
        above = slice(0, min(own.stop, diagonal))
        entries[above] = np.triu(parts.upper((above, own)), -own.start)
        if own.start < diagonal:
            entries[own.start :] += np.tril(parts.lower((slice(own.start, rows.stop), own)), -1)
    else:
        entries = parts.lower(region)
    whole = tuple(slice(0, size) for size in entries.shape)
    column = reading.column(backend, region, [Pieces([(whole, entries)])])
    column.norm = parts.norm
    if parts.upper and own.start < diagonal:
        column.swaps = backend.swaps(parts.pivots[own] - own.start)
        if own.stop < diagonal:  # a stored column never receives the swaps of later ones
            later = backend.swaps(parts.pivots[own.stop :] - own.stop)
            backend.swap_rows(column.below, later, undo=True)
        zeros = np.flatnonzero(entries[own].diagonal() == 0)
        column.zero_pivot = own.start + int(zeros[0]) if zeros.size else None
    return column
