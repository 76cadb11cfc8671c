"""Iterative refinement: an inexact factor gives corrections, and the true residual judges them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from multigpu.backend.entries import scales_for
from multigpu.batched.probes import looks_singular
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import (
    Scaled,
    measure,
)
from multigpu.dense.blas.product import product
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.redistribution import Term, Tiled

MOST_STEPS = 30


def refine(
    a: Scaled, b: Tiled, solve: Callable[[Tiled], DistributedMatrix], *, probe: bool = False
) -> DistributedMatrix | None:
    """Return the solution, or None as soon as the residuals stop falling.

    `solve` approximates the inverse of ``a.matrix``. With `probe`, a random right-hand side rides
    along, so that a matrix which may be singular gives None whatever `b` is.
    """
    grid, (n, count) = a.matrix.grid, b.shape
    given, eps = combine(grid, b.shape, Term(b)), float(np.finfo(grid.dtype).eps)
    scales = scales_for(measure(given, "b").largest, grid.dtype)
    terms = [Term(given, np.r_[scales, 1])]
    if probe:
        random = Chunked.replicated(np.random.default_rng(0).standard_normal(n))
        terms.append(Term(random, at=(0, count)))
    sides = combine(grid, (n, count + len(terms) - 1), *terms)
    del given, terms

    norm, lengths = a.sizes.one_norm, measure(sides).sums
    x, best, least = combine(grid, sides.shape, Term(solve(sides))), None, math.inf
    for step in range(MOST_STEPS):
        residual = combine(grid, x.shape, Term(sides), Term(product(grid, a.matrix, x), -1))
        with np.errstate(all="ignore"):
            growth = norm * measure(x).sums
            errors = measure(residual).sums / np.maximum(growth + lengths, np.finfo(float).tiny)
        error, before = float(errors.max(initial=0)), least
        if probe and looks_singular(growth[-1], eps):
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
        x = combine(grid, x.shape, Term(x), Term(solve(residual)))

    # The residual's own rounding errors set this limit.
    if best is None or not least <= max(4, n**0.5 / 2) * eps:
        return None
    with np.errstate(over="ignore"):
        return combine(grid, (n, count), Term(best, a.scale / scales))
