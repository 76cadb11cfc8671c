"""Factoring a stack of small matrices a column at a time, in whole-array operations."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from multigpu.backend.exponents import divided
from multigpu.backend.protocol import Array


def getrf(xp: ModuleType, a: Array) -> Array:
    count, m, n = a.shape
    each, order = xp.arange(count), xp.tile(xp.arange(m), (count, 1))
    for k in range(min(m, n)):
        column = a[:, k:, k]
        pivot = k + (xp.abs(column.real) + xp.abs(column.imag)).argmax(axis=1)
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


def _reflection(xp: ModuleType, x: Array) -> Array:
    """As LAPACK's larfg, for each row of x: returns tau, and leaves beta and then v[1:] in x."""
    with np.errstate(all="ignore"):
        # Squares must neither overflow nor lose digits by underflow.
        largest = xp.abs(x).max(axis=1)
        negligible = largest < 4 * np.finfo(x.dtype).tiny
        y = x * (1 / xp.where(negligible, 1, largest))[:, None]
        norm = xp.where(negligible, 1, xp.sqrt((xp.abs(y) ** 2).sum(axis=1)))
        beta = -xp.copysign(norm, y[:, 0].real)
        x[:, 1:] = y[:, 1:] / (y[:, 0] - beta)[:, None]
        x[:, 0] = xp.where(negligible, 0, beta * largest)
        return xp.where(negligible, 0, (beta - y[:, 0]) / beta)


def _reflect(xp: ModuleType, packed: Array, tau: Array, c: Array) -> None:
    """c = (I - tau v v^H) c, where v is `packed` with 1 for its first entry."""
    v = packed[:, :, None].copy()
    v[:, 0] = 1
    with np.errstate(under="ignore"):
        c -= v * (tau[:, None, None] * (v.conj().swapaxes(1, 2) @ c))


def _accumulate(xp: ModuleType, packed: Array, tau: Array, columns: int, shift: int) -> Array:
    """The first columns of a product of reflections. Number k starts in row k + shift."""
    q = xp.tile(xp.eye(packed.shape[1], columns, dtype=packed.dtype), (len(packed), 1, 1))
    for k in reversed(range(tau.shape[1])):
        _reflect(xp, packed[:, k + shift :, k], tau[:, k], q[:, k + shift :, k + shift :])
    return q


def geqrf(xp: ModuleType, a: Array) -> Array:
    tau = xp.empty((len(a), min(a.shape[1:])), a.dtype)
    for k in range(tau.shape[1]):
        tau[:, k] = _reflection(xp, a[:, k:, k])
        _reflect(xp, a[:, k:, k], tau[:, k].conj(), a[:, k:, k + 1 :])
    return tau


def tridiagonalize(xp: ModuleType, a: Array) -> tuple[Array, Array]:
    count, n, _ = a.shape
    a += xp.tril(a, -1).conj().swapaxes(1, 2)
    tau = xp.empty((count, n - 1), a.dtype)
    for k in range(n - 1):
        column, rest = a[:, k + 1 :, k], a[:, k + 1 :, k + 1 :]
        tau[:, k] = _reflection(xp, column)
        _reflect(xp, column, tau[:, k].conj(), rest)
        _reflect(xp, column.conj(), tau[:, k], rest.swapaxes(1, 2))
    d, e = (a.diagonal(-k, 1, 2).real.copy() for k in (0, 1))
    a[...] = _accumulate(xp, a, tau, n, 1)
    return d, e


def bidiagonalize(xp: ModuleType, a: Array) -> tuple[Array, Array, Array]:
    count, _, n = a.shape
    left, right, rows = (
        xp.empty((count, n), a.dtype),
        xp.empty((count, n - 1), a.dtype),
        a.swapaxes(1, 2),
    )
    for k in range(n):
        left[:, k] = _reflection(xp, a[:, k:, k])
        _reflect(xp, a[:, k:, k], left[:, k].conj(), a[:, k:, k + 1 :])
        if k + 1 < n:
            right[:, k] = _reflection(xp, rows[:, k + 1 :, k])
            _reflect(xp, rows[:, k + 1 :, k], right[:, k].conj(), rows[:, k + 1 :, k + 1 :])
    d, e = (a.diagonal(k, 1, 2).real.copy() for k in (0, 1))
    vh = _accumulate(xp, rows, right, n, 1).swapaxes(1, 2)
    a[...] = _accumulate(xp, a, left, n, 0)
    return d, e, vh
