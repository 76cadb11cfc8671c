"""The exponential of one matrix across the workers: the method of `taylor`, on their products."""

from __future__ import annotations

import math

import numpy as np

from multigpu.backend import taylor
from multigpu.backend.protocol import Array, Backend
from multigpu.dense.combination import Term, combine
from multigpu.dense.measures import measure, survey
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.data.regions import Region
from multigpu.runtime.monitoring.warning import warn

WORKSPACE = 10
"""On one device, in matrices."""


def large_expm(on: Setting, given: Array) -> Array:
    n, shape = len(given), given.shape
    a = combine(on, shape, Term(given))
    sizes = measure(on, a)
    if not np.isfinite(sizes.largest).all() or np.isnan(sizes.sums).any():
        return combine(on, shape, then=_fill_with_nan)
    f, squarings = _polynomial(on, a, sizes.largest.max().astype(np.finfo(on.dtype).dtype))
    del a

    # E = F + H, where H is diagonal, and holds a column's 1 until that entry is far from it.
    held, mirrored = np.ones(n), []
    watched = squarings >= taylor.WATCHED_SQUARINGS or sizes.largest.max() > taylor.WATCHED_ENTRY
    for left in range(squarings, -1, -1):
        whole = combine(on, shape, Term(f), diagonal=held)
        if watched:
            pair = whole, combine(on, shape, Term(whole, trans="T"))
            mirrored.append(sum(part for _, part in survey(on, _mirrored_sum, *pair)))
            del pair
        if not left:
            break
        released = held * (abs(measure(on, f).diagonal) > 0.5)
        if released.any():
            f, held = combine(on, shape, Term(f), diagonal=released), held - released
        # E^2 - H = E F + F H
        f = combine(on, shape, Term(product(on, whole, f)), Term(f, held))
    if watched and taylor.is_unstable(np.array(mirrored)[:, None], n)[0]:
        warn(
            "the squarings of this exponential cancel, as the matrix is large and far from normal, "
            "so it may have lost digits; on one device, mg.expm would redo it in higher precision",
            IllConditionedWarning,
        )
    return whole


def _polynomial(on: Setting, a: Array, largest: Array) -> tuple[Array, int]:
    """exp(A / 2^s) - I, and s."""
    degree, radius = taylor.polynomial(on.dtype)
    for excess in (0, int(taylor.excess_exponent(largest, len(a)))):
        powers = [combine(on, a.shape, Term(a, 2.0**-excess)) if excess else a]
        for _ in range(3):
            powers.append(product(on, powers[-1], powers[0]))
        if math.isfinite(norm := measure(on, powers[3]).frobenius):
            break
    halvings = int(taylor.halvings_for(np.float64(norm) ** 2, radius))

    def term(power: int, k: int) -> Term:
        return Term(powers[power - 1], 2.0 ** (-halvings * power) / math.factorial(k + power))

    # Horner's rule in X^4
    powers[3] = combine(on, a.shape, Term(powers[3], 2.0 ** (-4 * halvings)))
    higher = Term(powers[3], 1 / math.factorial(degree))
    for k in range(degree - 4, -1, -4):
        constant = 1 / math.factorial(k) if k else None
        f = combine(on, a.shape, higher, term(3, k), term(2, k), term(1, k), diagonal=constant)
        if k:
            higher = Term(product(on, f, powers[3]))
    return f, excess + halvings


def _fill_with_nan(backend: Backend, region: Region, out: Array) -> None:
    out[...] = np.nan


def _mirrored_sum(backend: Backend, region: Region, e: Array, transposed: Array) -> float:
    with np.errstate(all="ignore"):
        return float(backend.sizes(e.T * transposed.T)[0].sum())
