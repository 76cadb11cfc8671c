"""Iterative refinement: an inexact factor gives corrections, and the true residual judges them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.combination import Term, combine
from multigpu.dense.conditioning import MARGIN
from multigpu.dense.measures import Scaled, measure, scales_for
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.runtime.data.arrays import finished

MOST_STEPS = 30


def refine(
    on: Setting, a: Scaled, b: Array, solve: Callable[[Array], Array], *, probe: bool = False
) -> Array | None:
    """The solution for a vector or a matrix, or None as soon as the residuals stop falling.

    `solve` approximates the inverse of ``a.array``. With `probe`, a random right-hand side rides
    along, so that a matrix which may be singular gives None whatever `b` is.
    """
    given = b[:, None] if b.ndim == 1 else b
    (n, count), eps = given.shape, float(np.finfo(on.dtype).eps)
    given = combine(on, given.shape, Term(given))
    scales = scales_for(measure(on, given, "b").largest, on.dtype)
    terms = [Term(given, np.r_[scales, 1])]
    if probe:
        terms.append(Term(np.random.default_rng(0).standard_normal((n, 1)), at=(0, count)))
    sides = combine(on, (n, count + len(terms) - 1), *terms)
    del given, terms

    norm, lengths = a.sizes.one_norm, measure(on, sides).sums
    x, best, least = combine(on, sides.shape, Term(solve(sides))), None, math.inf
    for step in range(MOST_STEPS):
        residual = combine(on, x.shape, Term(sides), Term(product(on, a.array, x), -1))
        with np.errstate(all="ignore"):
            growth = norm * measure(on, x).sums
            errors = measure(on, residual).sums / np.maximum(growth + lengths, np.finfo(float).tiny)
        error, before = float(errors.max(initial=0)), least
        if probe and not growth[-1] * eps * MARGIN < 1:
            return None
        if error < least:
            best, least = x, error
        # Give up once the present rate would not get there in the steps that are left.
        if (
            error <= eps / 4
            or not error < before / 2
            or error * (error / before) ** (MOST_STEPS - step) > eps
        ):
            break
        x = combine(on, x.shape, Term(x), Term(solve(residual)))

    if not least <= max(4, n**0.5 / 2) * eps:  # the residual's own rounding errors
        return None
    with np.errstate(over="ignore"):
        x = combine(on, (n, count), Term(best, a.scale / scales))
    return finished(x[:, 0]) if b.ndim == 1 else x
