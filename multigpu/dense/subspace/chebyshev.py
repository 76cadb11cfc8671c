"""Turning residuals into directions that a Chebyshev filter has improved.

For a Ritz pair (theta, x), the new direction is T(A) x - T(theta) x, where T is small over the
unwanted part of the spectrum. That is a polynomial in A times the residual, so it has no
cancellation near convergence, and single precision is enough for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.subspace.operators import Operator, Recurrence

_HIGHEST_DEGREE = 100


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def centre(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    def rates(self, values: Array) -> Array:
        """Return the logarithm of the growth at each value, for each degree of the filter."""
        return np.arccosh(np.maximum(abs(np.asarray(values) - self.centre) / self.radius, 1))


def recurrence_for(
    a: Operator, values: Array, slowest: Array, unwanted: Interval, spectrum: Interval, gain: float
) -> Recurrence | None:
    """Return the filter for residuals of these Ritz `values`, or None if it would have degree 1.

    It should raise the `slowest` values by exp(gain), beside anything in the `unwanted` interval.
    """
    # An interval that starts too near those values would damp them as well.
    margin = unwanted.radius * (math.cosh(gain / _HIGHEST_DEGREE) - 1)
    below = slowest < unwanted.centre
    unwanted = Interval(
        max(unwanted.low, slowest[below].max(initial=-math.inf) + margin),
        min(unwanted.high, slowest[~below].min(initial=math.inf) - margin),
    )
    if not unwanted.radius > 100 * np.finfo(a.dtype).eps * max(map(abs, spectrum)):
        return None
    # What grows fastest must leave some digits to the rest.
    digits = -0.75 * math.log(np.finfo(a.filter_dtype(unwanted.centre, unwanted.radius)).eps)
    fastest, least = unwanted.rates(spectrum).max(), unwanted.rates(slowest).min()
    steps = _HIGHEST_DEGREE, digits / max(fastest, 1e-9), gain / max(least, 1e-9) + 0.5
    if (degree := int(min(steps))) < 2:
        return None
    places = (values - unwanted.centre) / unwanted.radius
    weights = 2 * np.polynomial.chebyshev.chebvander(places, degree - 1).T[1:]
    return Recurrence(unwanted.centre, unwanted.radius, weights)
