"""QR by blocks of Householder reflections, each in the compact WY form I - V T V^H.

A factored column holds R, and under its diagonal block the rest of V. Its `extra` is V's top
square beside T.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from multigpu.backend.protocol import (
    STRICTLY_LOWER,
    UPPER,
    WHOLE,
    Array,
    Backend,
    Trans,
)
from multigpu.dense.cholesky_qr import cholesky_qr
from multigpu.dense.columns import Column, copied
from multigpu.dense.extraction import Triangle
from multigpu.dense.schedule import Method
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import Sweep
from multigpu.errors import out_of_range
from multigpu.runtime.layout import Layout

BY_PRODUCTS_FROM = {"cuda": 256}
"""From this width a tall panel is quicker by `cholesky_qr`, which also shares the device with the
updates. cuSOLVER takes some 25 microseconds for each column, and the whole device."""
_LARGEST_T = 4


def factor_panel(backend: Backend, column: Column) -> None:
    height, width = column.rows(column.start).shape
    wide_enough = width >= BY_PRODUCTS_FROM.get(backend.name, math.inf)
    if not (wide_enough and height >= 3 * width and _by_products(backend, column)):
        _by_columns(backend, column)


def _by_products(backend: Backend, column: Column) -> bool:
    """The one block reflection that takes a diagonal of signs S to the panel's Q, if that is safe.

    It has V = Q - S and T = (I - Q[top]^H S)^-1, and is unitary to within |T|^2 epsilon (Sun and
    Bischof, SIAM J. Matrix Anal. Appl. 16, 1995).
    """
    if not (factors := cholesky_qr(backend, column.rows(column.start), overwrite=False)):
        return False
    (q, r), xp = factors, backend.xp
    width, index = len(r), xp.arange(len(r))
    extra, gram = backend.empty(width, 2 * width, r.dtype), backend.empty(width, width, r.dtype)
    top, t = extra[:, :width], extra[:, width:]
    signs = xp.where(q.diagonal().real > 0, -1, 1).astype(r.dtype)
    backend.copy(q[:width], out=top)
    top[index, index] -= signs
    # T = -S V[top]^-H = -S (V[top] V[top]^H)^-1 V[top]
    backend.multiply(top, top, trans_b="C", out=gram)
    backend.copy(gram, out=t)
    t[index, index] -= _LARGEST_T**-2
    if backend.potrf(t) is not None or backend.potrf(gram) is not None:
        return False
    backend.copy(top, out=t)
    backend.trsm(gram, t, lower=True)
    backend.trsm(gram, t, lower=True, trans="C")
    t.T[...] *= -signs
    r.T[...] *= signs
    backend.copy(r, out=column.diagonal)
    backend.copy(q[width:], out=column.below)
    column.extra = extra
    return True


def _by_columns(backend: Backend, column: Column) -> None:
    tau = backend.geqrf(column.rows(column.start))
    _check_range(backend, column, tau[:, None])
    width = len(tau)
    column.extra = backend.empty(width, 2 * width, tau.dtype)
    top, t, index = column.extra[:, :width], column.extra[:, width:], backend.xp.arange(width)
    backend.copy(column.diagonal, out=top, band=STRICTLY_LOWER)
    top[index, index] = 1
    # T = (I + diag(tau) triu(V^H V, 1))^-1 diag(tau), which needs no division by tau
    gram = backend.empty(width, width, tau.dtype)
    backend.multiply(top, top, trans_a="C", out=gram)
    backend.multiply(column.below, column.below, trans_a="C", out=gram, add=True)
    gram.T[...] *= tau
    t.T[...] = 0
    t[index, index] = tau
    backend.trsm(gram, t, lower=False, unit=True)


def _check_range(backend: Backend, column: Column, *more: Array) -> None:
    """Reflections keep a column's length, so only one whose norm is near the limit can overflow."""
    if column.norm > float(np.finfo(column.data.dtype).max) / (8 * column.data.shape[1]):
        finite = (backend.xp.isfinite(x).all() for x in (column.data, *more))
        if not all(finite):
            raise out_of_range()


def reflect(backend: Backend, panel: Column, trans: Trans, x_top: Array, x_rest: Array) -> None:
    """x = (I - V op(T) V^H) x, for the rows of x beside the panel's diagonal and below it."""
    width = len(panel.extra)
    top, t = panel.extra[:, :width], panel.extra[:, width:]
    inner, scaled = (backend.empty(width, x_top.shape[1], t.dtype) for _ in range(2))
    backend.multiply(top, x_top, trans_a="C", out=inner)
    backend.multiply(panel.below, x_rest, trans_a="C", out=inner, add=True)
    backend.multiply(t, inner, trans_a=trans, out=scaled)
    backend.gemm(top, scaled, out=x_top)
    backend.gemm(panel.below, scaled, out=x_rest)


def apply_panel(backend: Backend, panel: Column, column: Column) -> None:
    # A[k:, j] = H[k]^H A[k:, j]
    reflect(backend, panel, "C", column.rows(panel.start, panel.stop), column.rows(panel.stop))
    _check_range(backend, column)


def factor_flops(m: int, k: slice) -> float:
    width = k.stop - k.start
    return 2 * width**2 * (m - k.start - width / 3)


def apply_flops(m: int, k: slice, j: slice) -> float:
    return 4 * (k.stop - k.start) * (j.stop - j.start) * (m - k.start)


HOUSEHOLDER = Method(
    "qr", WHOLE, factor_panel, apply_panel, factor_flops, apply_flops, blocked_from=None
)


@dataclass(frozen=True)
class Reflection(Sweep):
    """x = op(Q) x, for the square Q."""

    of_identity: bool = False
    """Whether x starts as the identity, whose earlier columns a panel then leaves alone."""
    flops_per_entry: ClassVar[int] = 4

    def order(self, count: int) -> range:
        return super().order(count)[::-1]

    def apply(self, backend: Backend, column: Column, x: Column) -> None:
        first = max(0, column.start - x.start) if self.of_identity else 0
        if first < x.data.shape[1]:
            top, rest = x.rows(column.start, column.stop), x.rows(column.stop)
            reflect(backend, column, self.trans, top[:, first:], rest[:, first:])


def thin_qr(backend: Backend, a: Array) -> tuple[Array, Array]:
    """Q and R of a tall matrix on one device, which is overwritten."""
    if factors := cholesky_qr(backend, a, overwrite=True):
        return factors
    (m, n), column = a.shape, Column(0, 0, a, norm=math.inf)
    _by_columns(backend, column)
    q, index = backend.xp.zeros((m, n), a.dtype, order="F"), backend.xp.arange(n)
    q[index, index] = 1
    reflect(backend, column, "N", q[:n], q[n:])
    return q, copied(backend, column.diagonal, band=UPPER)


class Reflections:
    """A QR factorization, with Q as its reflections."""

    def __init__(self, on: Setting, a: Array, name: str = "a") -> None:
        self._stored = Stored.factor(on, HOUSEHOLDER, a, name)
        self.executor, self.dtype, self.shape = on.executor, on.dtype, self._stored.shape

    @property
    def closed(self) -> bool:
        return self._stored.closed

    def close(self) -> None:
        self._stored.close()

    def held(self) -> dict[str, int]:
        return self._stored.held()

    def q(self, columns: int | None = None, *, last_use: bool = False) -> Array:
        """The reduced Q, or so many columns of the square one."""
        sides = self._stored.identity(
            self.shape[0], min(self.shape) if columns is None else columns
        )
        return self._stored.sweep([Reflection(True, of_identity=True)], None, sides)[0]

    def r(self) -> Array:
        return self._stored.triangle(Triangle(lower=False))

    def diagonal(self) -> Array:
        """Of R, on the host."""
        return self._stored.summary().diagonal

    def times(self, c: Array, name: str, *, adjoint: bool) -> Array:
        """Q c or Q^H c, for the reduced Q and a vector or a matrix."""
        sides = self._stored.sides(name, c, min(self.shape) if adjoint else self.shape[0])
        return self._stored.sweep([Reflection(True, "C" if adjoint else "N")], c, sides)[0]

    def triangle(self) -> Stored:
        """R of a tall or square matrix, to solve with. It shares this factor's memory."""
        layout, n = self._stored.layout, self.shape[1]
        square = Layout((n, n), layout.edges, layout.workers)
        return Stored(self.executor, square, self._stored.columns, self.dtype)
