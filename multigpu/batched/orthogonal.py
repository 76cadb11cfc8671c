"""Condensing a piece of a tridiagonal system by rotations, which no singular piece can stop.

Row i ties the pair (x[i-1], x[i]) to the pair (x[i], x[i+1]) by two equations: itself, and
x[i] = x[i]. Neighbouring ties are merged, eliminating the pair between them, until one ties the
ends of the piece together: Wright's structured QR (SIAM J. Sci. Stat. Comput. 13, 1992). The
columns that go have no entries outside the piece, so they are independent unless the whole
matrix is singular. Arrays have the systems along their last axis.
"""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import numpy as np

from multigpu.backend.exponents import divided
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import along, any_true


class Condensed(NamedTuple):
    tie: Array
    """(2, 5, systems): coefficients of x[-1], x[0], x[m-1] and x[m], and the right-hand side."""
    vanished: Array
    """For each system, a row at which it is singular, or -1."""
    levels: list[Array]
    """(2, 7, merges, systems): what gives each eliminated pair from the pairs on either side."""


def condense(xp: ModuleType, rows: Array, tolerance: float) -> Condensed:
    """`rows` is (4, m, systems): the three diagonals, and the right-hand side."""
    _, m, systems = rows.shape
    size = xp.abs(rows[:3]).max(axis=0)
    ties = xp.zeros((2, 5, m, systems), rows.dtype)
    ties[0, [0, 1, 3, 4]] = divided(xp, rows, xp.where(size == 0, 1, size))
    ties[1, 1], ties[1, 2] = 1, -1

    vanished, levels = xp.full(systems, -1), list[Array]()
    while (merges := ties.shape[2] // 2) > 0:
        left, right = ties[:, :, 0 : 2 * merges : 2], ties[:, :, 1::2]
        # Columns: the pair between, the pair on the left, the pair on the right, the constants.
        work = xp.zeros((4, 7, merges, systems), rows.dtype)
        work[:2, [2, 3, 0, 1, 6]], work[2:, [0, 1, 4, 5, 6]] = left, right
        for upper, lower in ((0, 1), (0, 2), (0, 3), (1, 2), (1, 3)):
            _rotate(xp, work[upper, upper:], work[lower, upper:])
        tiny = xp.minimum(xp.abs(work[0, 0]), xp.abs(work[1, 1])) <= tolerance
        if any_true(tiny):
            row = (2 * along("argmax", tiny, 0) + 1) * 2 ** len(levels)
            vanished = xp.where(along("any", tiny, 0) & (vanished < 0), row, vanished)
        levels.append(work[:2].copy())
        ties = xp.concatenate([work[2:, 2:], ties[:, :, 2 * merges :]], axis=2)

    tie = ties[:, :, 0]
    dependent = along("any", xp.abs(tie[:, :4]).max(axis=1) <= tolerance, 0)
    return Condensed(tie, xp.where(dependent & (vanished < 0), m - 1, vanished), levels)


def _rotate(xp: ModuleType, upper: Array, lower: Array) -> None:
    """Zero lower[0], in place."""
    length = xp.hypot(xp.abs(upper[0]), xp.abs(lower[0]))
    idle = length < np.finfo(length.dtype).tiny
    c, s = xp.where(idle, 1, upper[0] / length), xp.where(idle, 0, lower[0] / length)
    upper[...], lower[...] = c.conj() * upper + s.conj() * lower, c * lower - s * upper


def expand(xp: ModuleType, levels: list[Array], ends: Array) -> Array:
    """x as (m, systems), from its `ends`: x[-1], x[0], x[m-1] and x[m]."""
    pairs = xp.stack([ends[:2], ends[2:]], axis=1)
    for level in reversed(levels):
        merges = level.shape[2]
        known = xp.concatenate([pairs[:, :merges], pairs[:, 1 : merges + 1]])
        rest = level[:, 6] - (level[:, 2:6] * known).sum(axis=1)
        second = rest[1] / level[1, 1]
        first = (rest[0] - level[0, 1] * second) / level[0, 0]
        finer = xp.empty((2, pairs.shape[1] + merges, pairs.shape[2]), pairs.dtype)
        finer[:, 0 : 2 * merges : 2], finer[:, 2 * merges :] = pairs[:, :merges], pairs[:, merges:]
        finer[:, 1 : 2 * merges : 2] = xp.stack([first, second])
        pairs = finer
    return pairs[1, :-1]
