"""From a basis of the rational solutions to a basis of the integer ones.

With d the common denominator, the pivot unknowns are Y z / d for the free unknowns z. So the
integer solutions are the z with Y z = 0 modulo d, a lattice that is cut out one row at a time.
"""

from __future__ import annotations

import math

import numpy as np

from multigpu.backend.integers import flint, from_flint, to_flint
from multigpu.backend.protocol import Array
from multigpu.exact.echelon import Solutions


def saturated(solutions: Solutions) -> Array:
    """Columns whose integer combinations are all the integer solutions."""
    pivots, free, vectors = solutions
    d = math.lcm(*vectors[:, -1])
    y = vectors[:, :-1] * (d // vectors[:, -1:])
    z = to_flint(_congruent(y, d))
    z = z.lll()
    basis = np.empty((len(free), len(pivots) + len(free)), object)
    basis[:, pivots], basis[:, free] = from_flint(z * to_flint(y) / d), from_flint(z)
    basis = from_flint(to_flint(basis).lll())
    for vector in basis:
        if vector[np.flatnonzero(vector)[-1]] < 0:
            vector *= -1
    return basis.T.copy()


def _congruent(y: Array, modulus: int) -> Array:
    """The Hermite basis, as the rows of a lower triangle, of the z with z y = 0 modulo d."""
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
        for j in np.flatnonzero(rest[:, 0]):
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
