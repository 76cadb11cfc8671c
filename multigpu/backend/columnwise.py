"""Factoring a stack of small matrices a column at a time, in whole-array operations."""

from __future__ import annotations

from types import ModuleType

import numpy as np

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
            a[:, k + 1 :, k] /= xp.where(diagonal == 0, 1, diagonal)
            a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, None, k, k + 1 :]
    return order
