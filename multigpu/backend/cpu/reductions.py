"""Reductions of stacks to tridiagonal and bidiagonal form."""

from __future__ import annotations

import numpy as np

from multigpu.backend import columnwise
from multigpu.backend.cpu.fortran import call_with_workspace
from multigpu.backend.protocol import Array

_SMALL = 8


def _diagonals(a: Array) -> tuple[Array, Array]:
    count, _, n = a.shape
    return np.empty((count, n), a.real.dtype), np.empty((count, n - 1), a.real.dtype)


def tridiagonalize(a: Array) -> tuple[Array, Array]:
    if columnwise.suits(a, _SMALL):
        return columnwise.tridiagonalize(columnwise.Reflections(np), a)
    n, (d, e), tau = a.shape[2], _diagonals(a), np.empty(a.shape[2], a.dtype)
    reduce, form = ("hetrd", "ungtr") if a.dtype.kind == "c" else ("sytrd", "orgtr")
    for i, matrix in enumerate(a):
        call_with_workspace(reduce, a, "L", n, matrix, d[i], e[i], tau)
        call_with_workspace(form, a, "L", n, matrix, tau)
    return d, e


def bidiagonalize(a: Array) -> tuple[Array, Array, Array]:
    if columnwise.suits(a, _SMALL):
        return columnwise.bidiagonalize(columnwise.Reflections(np), a)
    (count, m, n), (d, e) = a.shape, _diagonals(a)
    vh, (left, right) = np.empty((count, n, n), a.dtype).swapaxes(1, 2), np.empty((2, n), a.dtype)
    form = "ungbr" if a.dtype.kind == "c" else "orgbr"
    for i, matrix in enumerate(a):
        call_with_workspace("gebrd", a, m, n, matrix, d[i], e[i], left, right)
        vh[i] = matrix[:n]
        call_with_workspace(form, a, "P", n, n, m, vh[i], right)
        call_with_workspace(form, a, "Q", m, n, n, matrix, left)
    return d, e, vh
