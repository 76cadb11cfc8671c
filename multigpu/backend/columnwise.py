"""Factoring a stack of small matrices a column at a time, in whole-array operations."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from multigpu.backend.exponents import divided
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import along


def getrf(xp: ModuleType, a: Array) -> Array:
    count, m, n = a.shape
    each, order = xp.arange(count), xp.tile(xp.arange(m), (count, 1))
    for k in range(min(m, n)):
        column = a[:, k:, k]
        pivot = k + along("argmax", xp.abs(column.real) + xp.abs(column.imag), 1)
        for x in (a, order):
            x[each, pivot], x[:, k] = x[:, k].copy(), x[each, pivot]
        diagonal = a[:, k, k, None]
        with np.errstate(all="ignore"):
            a[:, k + 1 :, k] = divided(xp, a[:, k + 1 :, k], xp.where(diagonal == 0, 1, diagonal))
            a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, None, k, k + 1 :]
    return order


def suits(a: Array, order: int) -> bool:
    """Whether the stack has so many matrices of at most this order that these routines pay."""
    return min(a.shape[1:]) <= order and len(a) > 4 * min(a.shape[1:])


class Reflections:
    """Making and applying one Householder reflection for each matrix."""

    def __init__(self, xp: ModuleType) -> None:
        self.xp = xp

    def make(self, x: Array, tau: Array) -> None:
        """As LAPACK's larfg, for each row of x: sets tau, and leaves beta and then v[1:] in x."""
        xp = self.xp
        with np.errstate(all="ignore"):
            # Squares must neither overflow nor lose digits by underflow.
            largest = xp.abs(x).max(axis=1)
            negligible = largest < 4 * np.finfo(x.dtype).tiny
            y = x * (1 / xp.where(negligible, 1, largest))[:, None]
            norm = xp.where(negligible, 1, xp.sqrt((xp.abs(y) ** 2).sum(axis=1)))
            beta = -xp.copysign(norm, y[:, 0].real)
            x[:, 1:] = y[:, 1:] / (y[:, 0] - beta)[:, None]
            x[:, 0] = xp.where(negligible, 0, beta * largest)
            tau[...] = xp.where(negligible, 0, (beta - y[:, 0]) / beta)

    def apply(self, packed: Array, tau: Array, c: Array) -> None:
        """c = (I - tau v v^H) c, where v is `packed` with 1 for its first entry."""
        v = packed[:, :, None].copy()
        v[:, 0] = 1
        with np.errstate(under="ignore"):
            c -= v * (tau[:, None, None] * (v.conj().swapaxes(1, 2) @ c))


def _accumulate(
    reflections: Reflections, packed: Array, tau: Array, columns: int, shift: int
) -> Array:
    """The first columns of a product of reflections. Number k starts in row k + shift."""
    xp = reflections.xp
    q = xp.tile(xp.eye(packed.shape[1], columns, dtype=packed.dtype), (len(packed), 1, 1))
    for k in reversed(range(tau.shape[1])):
        reflections.apply(packed[:, k + shift :, k], tau[:, k], q[:, k + shift :, k + shift :])
    return q


def geqrf(reflections: Reflections, a: Array) -> Array:
    tau = reflections.xp.empty((len(a), min(a.shape[1:])), a.dtype)
    for k in range(tau.shape[1]):
        reflections.make(a[:, k:, k], tau[:, k])
        reflections.apply(a[:, k:, k], tau[:, k].conj(), a[:, k:, k + 1 :])
    return tau


def tridiagonalize(reflections: Reflections, a: Array) -> tuple[Array, Array]:
    xp, (count, n, _) = reflections.xp, a.shape
    a += xp.tril(a, -1).conj().swapaxes(1, 2)
    tau = xp.empty((count, n - 1), a.dtype)
    for k in range(n - 1):
        column, rest = a[:, k + 1 :, k], a[:, k + 1 :, k + 1 :]
        reflections.make(column, tau[:, k])
        reflections.apply(column, tau[:, k].conj(), rest)
        reflections.apply(column.conj(), tau[:, k], rest.swapaxes(1, 2))
    d, e = (a.diagonal(-k, 1, 2).real.copy() for k in (0, 1))
    a[...] = _accumulate(reflections, a, tau, n, 1)
    return d, e


def bidiagonalize(reflections: Reflections, a: Array) -> tuple[Array, Array, Array]:
    xp, (count, _, n) = reflections.xp, a.shape
    left, right, rows = (
        xp.empty((count, n), a.dtype),
        xp.empty((count, n - 1), a.dtype),
        a.swapaxes(1, 2),
    )
    for k in range(n):
        reflections.make(a[:, k:, k], left[:, k])
        reflections.apply(a[:, k:, k], left[:, k].conj(), a[:, k:, k + 1 :])
        if k + 1 < n:
            reflections.make(rows[:, k + 1 :, k], right[:, k])
            reflections.apply(rows[:, k + 1 :, k], right[:, k].conj(), rows[:, k + 1 :, k + 1 :])
    d, e = (a.diagonal(k, 1, 2).real.copy() for k in (0, 1))
    vh = _accumulate(reflections, rows, right, n, 1).swapaxes(1, 2)
    a[...] = _accumulate(reflections, a, left, n, 0)
    return d, e, vh
