"""Integer linear systems modulo many primes, by FLINT.

A `system` is the matrix [B | C] as limbs, of shape (columns, rows, limbs). Each column c of C has
one vector v, of one entry more than B has columns, which solves it if B v[:-1] + v[-1] c = 0.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend import integers
from multigpu.backend.integers import flint, from_flint, from_limbs, to_flint
from multigpu.backend.protocol import Array


def solve(system: Array, primes: list[int]) -> Array:
    """For a square B, the residues (primes, vectors, entries) of the vectors that end in det B.

    They are all zero for a prime that divides det B.
    """
    columns, rows, _ = system.shape
    matrix = from_limbs(system).T
    whole = to_flint(matrix[:, :rows]), to_flint(matrix[:, rows:])
    vectors = np.zeros((len(primes), columns - rows, rows + 1), np.uint32)
    for prime, out in zip(primes, vectors, strict=True):
        b, c = (flint().nmod_mat(part, prime) for part in whole)
        if determinant := int(b.det()):
            out[:, :-1], out[:, -1] = from_flint(b.solve(c) * (prime - determinant)).T, determinant
    return vectors


def combine(residues: Array, primes: list[int]) -> Array:
    """The limbs of the integers with these residues, if below a quarter of the primes' product."""
    modulus, cofactors, weights = integers.remainder_terms(primes)
    units = to_flint((np.array(cofactors, object) * np.array(weights, object))[None])
    sums = np.vstack([from_flint(units * to_flint(vector)) for vector in residues.swapaxes(0, 1)])
    nearest = (sums + modulus // 2) % modulus - modulus // 2
    return integers.to_limbs(nearest, integers.limbs_for(modulus.bit_length()))


def are_solutions(system: Array, vectors: Array) -> bool:
    """Whether each vector, given as limbs, solves its column exactly. B may have any shape."""
    columns, values = from_limbs(system), from_limbs(vectors)
    b, c = np.split(columns, [values.shape[1] - 1])
    return to_flint(values[:, :-1]) * to_flint(b) == to_flint(-values[:, -1:] * c)
