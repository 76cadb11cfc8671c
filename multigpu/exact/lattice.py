"""From a basis of the rational solutions to a basis of the integer ones.

With d the common denominator, the pivot unknowns are z Y / d for a row z of free unknowns. So the
integer solutions are the z with z Y = 0 modulo d, a lattice cut out by one column at a time.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from multigpu.backend.integers import flint, from_flint, to_flint
from multigpu.backend.protocol import Array
from multigpu.exact.echelon import Solutions

_LLL_BUDGET = 2**31
"""In the units of `_lll_cost`: a few seconds."""


def saturated(solutions: Solutions) -> Array:
    """Columns whose integer combinations are all the integer solutions."""
    pivots, free, vectors = solutions
    d = math.lcm(*vectors[:, -1])
    y = vectors[:, :-1] * (d // vectors[:, -1:])
    z = _congruent(y, d)

    def whole(z: Any, numerators: Any) -> Array:
        basis = np.empty((len(free), len(pivots) + len(free)), object)
        # FLINT's division raises unless it is exact, so these are solutions.
        basis[:, pivots], basis[:, free] = from_flint(numerators / d), from_flint(z)
        return basis

    if _lll_cost(z, y, d) > _LLL_BUDGET:  # then z is sparse, which FLINT would not use
        products = [row[used] @ y[used] for row in z for used in [np.flatnonzero(row)]]
        return whole(to_flint(z), to_flint(np.array(products))).T.copy()
    # Most of the work is done on z alone, whose rows are shorter.
    short = to_flint(z).lll(delta=0.75)
    basis = from_flint(to_flint(whole(short, short * to_flint(y))).lll())
    for vector in basis:
        if vector[np.flatnonzero(vector)[-1]] < 0:
            vector *= -1
    return basis.T.copy()


def _lll_cost(z: Array, y: Array, d: int) -> int:
    """The cube of the lattice's dimension, times roughly the bits of its volume."""
    steepness = abs(y).max(initial=0).bit_length() - d.bit_length()
    bits = sum(x.bit_length() - 1 for x in z.diagonal()) + min(y.shape) * max(steepness - 16, 0)
    return len(z) ** 3 * (bits + 32)


def _congruent(y: Array, modulus: int) -> Array:
    """The Hermite basis, as the rows of a lower triangle, of the z with z y = 0 modulo that."""
    count, congruences = y.shape
    fmpz = flint().fmpz
    d = fmpz(modulus)
    # Each row is z y and then z. Any multiple of d may be added to z, except on the diagonal.
    rows = np.hstack([np.frompyfunc(fmpz, 1, 1)(y) % d, np.identity(count, object)])
    diagonal = np.ones(count, object)
    for i in range(congruences):
        # The carrier is a combination of the rows so far whose first entry is their gcd with d.
        rest = rows[:, i:]
        carrier, gcd = np.zeros(rest.shape[1], object), modulus
        for j in np.flatnonzero(rest[:, 0]).tolist():
            row, value = rest[j].copy(), int(rest[j, 0])
            common = math.gcd(gcd, value)
            scale, multiple = gcd // common, value // common
            rest[j] = (row * fmpz(scale) - carrier * fmpz(multiple)) % d
            if scale > 1:
                t = pow(multiple, -1, scale)
                carrier = (carrier * fmpz((1 - t * multiple) // scale) + row * fmpz(t)) % d
                diagonal[j] *= scale
                gcd = common
    z = rows[:, congruences:]
    np.fill_diagonal(z, diagonal)
    for j in reversed(range(count)):
        below, support = j + 1 + np.flatnonzero(z[j + 1 :, j]), np.flatnonzero(z[j])
        z[np.ix_(below, support)] -= np.outer(z[below, j] // z[j, j], z[j, support])
    return z
