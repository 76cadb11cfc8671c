"""Finding the singular band systems whose pivots all look sound.

Elimination can magnify the rounding error that stands for a zero pivot, and the solution is then
huge. So is the right solution of a growing recurrence, or for badly scaled unknowns. To tell them
apart, each equation is given a random error of the size of its own rounding, epsilon |A| |x|, and
the system is solved for that: a statistical estimate of Skeel's condition number (Kenney and
Laub, SIAM J. Sci. Comput. 15, 1994). Arrays have a row for each system.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from multigpu.backend.protocol import Array, Breakdown
from multigpu.backend.reducing import along, first_true, unravel

PROBES = 4
_LARGEST_CHANGE = 1 / 8
"""A singular system's solution changes by about its own size or more, for most probes."""
_UNKNOWNS_AT_ONCE = 2**22


def picked(xp: ModuleType, x: Array, batch: Sequence[int], chosen: Array, core: int = 1) -> Array:
    """Return what an operand that broadcasts gives to the systems with these flat indices."""
    batch = 1, *batch
    return xp.broadcast_to(x, (*batch, *x.shape[x.ndim - core :]))[unravel(chosen, batch)]


def rounding_of(xp: ModuleType, x: Array) -> Array:
    return xp.abs(x * np.finfo(x.dtype).eps)


def probes(xp: ModuleType, errors: Array, seed: int = 0) -> Array:
    """Return errors of about these sizes, on a new first axis."""
    weights = np.random.default_rng(seed).standard_normal((PROBES, 1, errors.shape[-1]))
    return xp.asarray(weights.astype(errors.dtype)) * errors


def largest(xp: ModuleType, x: Array) -> Array:
    """Return each system's largest modulus, over all the probes if there are any."""
    sizes = along("max", xp.abs(x), -1)
    return along("max", sizes, 0) if x.ndim == 3 else sizes


def is_lost(xp: ModuleType, change: Array, size: Array) -> Array:
    """Say which solutions of this `size` are mere rounding error. NaN and infinity are not."""
    return xp.isfinite(size) & ~(change <= _LARGEST_CHANGE * size)


@np.errstate(all="ignore")
def first_singular(
    xp: ModuleType,
    grown: Array,
    batch: Sequence[int],
    x: Array,
    respond: Callable[[Array, Array], Array],
) -> Breakdown | None:
    """Judge the `grown` systems of x (*batch, n, k), and fill the singular ones with NaN.

    ``respond(chosen, rounding)`` solves some systems for the `probes` of |A| times `rounding`.
    """
    (n, k), first = x.shape[-2:], None
    at_once = max(1, _UNKNOWNS_AT_ONCE // (n * k))
    for start in range(0, len(grown), at_once):
        chosen = xp.asarray(grown[start : start + at_once])
        sizes = xp.abs(picked(xp, x, batch, chosen, 2))
        if k > 1:  # Each column counts alike, whatever its scale.
            peaks = along("max", sizes, 1)[:, None]
            sizes /= xp.where(peaks == 0, 1, peaks)
        sizes = along("max", sizes, 2)
        change = largest(xp, respond(chosen, rounding_of(xp, sizes)))
        if (i := first_true(lost := is_lost(xp, change, largest(xp, sizes)))) is not None:
            first = first or Breakdown(int(chosen[i]), int(sizes[i].argmax()))
            x[None][unravel(chosen[lost], (1, *batch))] = np.nan
    return first
