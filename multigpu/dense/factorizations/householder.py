"""QR by blocks of Householder reflections, each in the compact WY form I - V T V^H.

A factored column holds R, and under its diagonal block the rest of V. Its extra is V's top square
above T.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from multigpu.backend.entries import copied
from multigpu.backend.exponents import is_safe
from multigpu.backend.protocol import STRICTLY_LOWER, UPPER, WHOLE, Array, Backend
from multigpu.backend.reducing import all_finite
from multigpu.dense.blas.combination import (
    add_diagonal,
    combine,
    load,
    part_of,
    shift,
    shift_columns,
)
from multigpu.dense.blas.measures import diagonal_of, is_finite
from multigpu.dense.blas.panels import Panel, broadcast_panel, extra_of, extras_for, gathered
from multigpu.dense.blas.steps import Piece, Step, factorization_steps
from multigpu.dense.blas.sweeps import Sweep, sides_for, substitute
from multigpu.dense.factorizations.cholesky_qr import cholesky_qr
from multigpu.dense.factorizations.triangles import Summary, Triangles, factored
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.errors import out_of_range

BY_PRODUCTS_FROM = {"cuda": 256}
"""From this width a tall panel is quicker by `cholesky_qr`, which also shares the device with the
updates. cuSOLVER takes some 25 microseconds for each column, and the whole device."""
SCRATCH = 4
"""The steps in flight hold about so many more block columns than those of LU."""
_LARGEST_T = 4


@dataclass(frozen=True)
class Reflection(Sweep):
    """x = op(Q) x for the square Q, where each panel gives x = (I - V op(T) V^H) x."""

    of_identity: bool = False
    """Whether x starts as the identity, whose earlier columns a panel then leaves alone."""

    def is_forward(self) -> bool:
        return self.trans != "N"

    def first_column(self, span: slice) -> int:
        return span.start if self.of_identity else 0

    def prepare(self, panel: Panel, x: Array, piece: Piece | None = None) -> Array:
        backend, x_top, width = panel.backend, x[panel.beside_diagonal], panel.rest.shape[1]
        inner, scaled = (backend.packed(width, x.shape[1], x.dtype) for _ in range(2))
        backend.gemm(1, panel.rest, x[panel.beside_rest], 0, inner, trans_a="C")
        backend.gemm(1, panel.extra[: len(x_top)], x_top, 1, inner, trans_a="C")
        panel.column.allreduce(inner)
        backend.gemm(1, panel.extra[width:], inner, 0, scaled, trans_a=self.trans)
        return scaled

    def apply(self, panel: Panel, x: Array, piece: Piece | None, scaled: Array) -> None:
        x_top = x[panel.beside_diagonal]
        panel.backend.gemm(-1, panel.extra[: len(x_top)], scaled, 1, x_top)
        panel.backend.gemm(-1, panel.rest, scaled, 1, x[panel.beside_rest])


def factor_in_place(a: DistributedMatrix) -> DistributedMatrix:
    """Overwrite A with R and V, and return the panels' extras."""
    extras, reflection = extras_for(a, squares=2), Reflection(True, "C")
    for step in factorization_steps(a, "qr", lower=False, extras=extras):
        # A[k:, k] = H[k] R[k, k]
        step.factor(partial(_factor_panel, extras))
        with step.task("broadcast"):
            panel = broadcast_panel(a, step.span, extras=extras, below=step.span.stop)
        # A[k:, k+1:] = H[k]^H A[k:, k+1:]
        step.update(partial(reflection.apply, panel), partial(reflection.prepare, panel))
    return extras


def _factor_panel(extras: DistributedMatrix, step: Step) -> None:
    backend, width = step.a.backend, step.span.stop - step.span.start
    with _panel_and_extra(step.a, step.span, extras) as (panel, extra), np.errstate(all="ignore"):
        if panel is not None:
            wide_enough = width >= BY_PRODUCTS_FROM.get(backend.name, math.inf)
            if not (
                wide_enough and len(panel) >= 3 * width and _by_products(backend, panel, extra)
            ):
                _by_columns(backend, panel, extra)


@contextmanager
def _panel_and_extra(
    a: DistributedMatrix, span: slice, extras: DistributedMatrix
) -> Iterator[tuple[Array, Array]]:
    """Give one rank of the grid column the whole panel, and then share the extra that it fills."""
    width = span.stop - span.start
    extra = a.backend.packed(2 * width, width, a.dtype)
    with gathered(a, span) as panel:
        yield panel, extra
    a.communicator.column.broadcast(extra, a.rows.owner(span.start))
    a.backend.copy(extra, out=extra_of(extras, span, write=True))


def product_of_reflections(v: DistributedMatrix, tau: Array) -> DistributedMatrix:
    """Return the reduced Q of the reflections under the diagonal of `v`, given every rank's tau."""
    extras = extras_for(v, squares=2)
    for span in v.own_columns:
        with v.grid.task("qr", "panel"), _panel_and_extra(v, span, extras) as (panel, extra):
            if panel is not None:
                _join_reflections(v.backend, panel, tau[span], extra)
    return Reflections(Triangles(v, Summary(1), ()), extras).q()


def orthonormalized(grid: Grid, u: Tiled, columns: int) -> DistributedMatrix:
    """Return so many orthonormal columns, which start with those of `u` as far as they are so."""
    factor, signs = Reflections.of(grid, u), np.ones(columns)
    signs[: u.shape[1]] = np.where(factor.summary.diagonal.real < 0, -1, 1)
    return combine(grid, (u.shape[0], columns), Term(factor.q(columns), signs))


def _by_products(backend: Backend, panel: Array, extra: Array) -> bool:
    """Find the one block reflection that takes a diagonal of signs S to the panel's Q, if safe.

    It has V = Q - S and T = (I - Q[top]^H S)^-1, and is unitary to within |T|^2 epsilon (Sun and
    Bischof, SIAM J. Matrix Anal. Appl. 16, 1995).
    """
    if not (factors := cholesky_qr(backend, panel, overwrite=False)):
        return False
    (q, r), xp = factors, backend.xp
    width, index = len(r), xp.arange(len(r))
    top, t, gram = extra[:width], extra[width:], backend.empty(width, width, r.dtype)
    signs = xp.where(q.diagonal().real > 0, -1, 1).astype(r.dtype)
    backend.copy(q[:width], out=top)
    top[index, index] -= signs
    # T = -S V[top]^-H = -S (V[top] V[top]^H)^-1 V[top]
    backend.gemm(1, top, top, 0, gram, trans_b="C")
    backend.copy(gram, out=t)
    t[index, index] -= _LARGEST_T**-2
    if backend.potrf(t)() is not None or backend.potrf(gram)() is not None:
        return False
    backend.copy(top, out=t)
    backend.trsm(gram, t, lower=True)
    backend.trsm(gram, t, lower=True, trans="C")
    t.T[...] *= -signs
    r.T[...] *= signs
    backend.copy(r, out=panel[:width])
    backend.copy(q[width:], out=panel[width:])
    return True


def _by_columns(backend: Backend, panel: Array, extra: Array) -> None:
    _join_reflections(backend, panel, backend.geqrf(panel), extra)


def _join_reflections(backend: Backend, panel: Array, tau: Array, extra: Array) -> None:
    """Find the extra of the reflections that lie under a panel's diagonal."""
    width, index = len(tau), backend.xp.arange(len(tau))
    top, t, below = extra[:width], extra[width:], panel[width:]
    backend.copy(panel[:width], out=top, band=STRICTLY_LOWER)
    top[index, index] = 1
    # T = (I + diag(tau) triu(V^H V, 1))^-1 diag(tau), which needs no division by tau
    gram = backend.empty(width, width, tau.dtype)
    backend.gemm(1, top, top, 0, gram, trans_a="C")
    backend.gemm(1, below, below, 1, gram, trans_a="C")
    gram.T[...] *= tau
    backend.zero(t)
    t[index, index] = tau
    backend.trsm(gram, t, lower=False, unit=True)


def thin_qr(backend: Backend, a: Array) -> tuple[Array, Array]:
    """Return Q and R of a tall matrix on one device, which is overwritten."""
    if factors := cholesky_qr(backend, a, overwrite=True):
        return factors
    (m, n), xp = a.shape, backend.xp
    extra, scaled = backend.empty(2 * n, n, a.dtype), backend.empty(n, n, a.dtype)
    with np.errstate(all="ignore"):
        _by_columns(backend, a, extra)
    if not (all_finite(a) and all_finite(extra)):
        raise out_of_range()
    # Q = I[:, :n] - V T V[top]^H
    q, r = xp.eye(n, m, dtype=a.dtype).T, copied(backend, a[:n], band=UPPER)
    backend.gemm(1, extra[n:], extra[:n], 0, scaled, trans_b="C")
    backend.copy(extra[:n], out=a[:n])
    backend.gemm(-1, a, scaled, 1, q)
    return q, r


class Reflections(NamedTuple):
    """A QR factorization with Q as its reflections, which lie under R in `triangle`."""

    triangle: Triangles
    extras: DistributedMatrix

    @classmethod
    def of(cls, grid: Grid, a: Tiled, name: str = "a") -> Reflections:
        matrix, summary, extras = factored(grid, "qr", a, WHOLE, factor_in_place, name=name)
        # Reflections keep a column's length, so only a matrix that could not be shifted overflows.
        if not (is_safe(summary.norm, grid.dtype) or (is_finite(matrix) and is_finite(extras))):
            raise grid.failure(out_of_range())
        summary = summary._replace(diagonal=diagonal_of(matrix))
        return cls(Triangles(matrix, summary, (Sweep(lower=False),)), extras)

    @property
    def summary(self) -> Summary:
        return self.triangle.summary

    def q(self, columns: int | None = None) -> DistributedMatrix:
        """Return the reduced Q, or so many columns of the square one."""
        a = self.triangle.matrix
        x = sides_for(a, (len(a), min(a.shape) if columns is None else columns), a.grid.dtype)
        add_diagonal(x, 1)
        substitute(a, [Reflection(True, of_identity=True)], x, self.extras)
        return x

    def times(self, c: Tiled, name: str, *, adjoint: bool) -> DistributedMatrix:
        """Return Q c or Q^H c, for the reduced Q."""
        a = self.triangle.matrix
        x = sides_for(a, (len(a), c.shape[1]), a.grid.dtype)
        shifts = shift_columns(x, load(c, name, x))
        substitute(a, [Reflection(True, "C" if adjoint else "N")], x, self.extras)
        shift(x, -shifts)
        crops = adjoint and len(a) > a.shape[1]
        return part_of(x, slice(a.shape[1]), slice(None)) if crops else x
