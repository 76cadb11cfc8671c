"""The null space as the reduced row echelon form gives it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from multigpu.backend.integers import from_flint, pivots_of, to_flint
from multigpu.backend.protocol import Array


class Solutions(NamedTuple):
    """One solution for each free unknown, in which the other free unknowns are zero."""

    pivots: Array
    free: Array
    vectors: Array
    """Python integers. Row j has the values of the pivot unknowns, and then that of `free[j]`."""

    @classmethod
    def trivial(cls, pivots: Array, free: Array) -> Solutions:
        """For a matrix with no pivot, or with no free unknown."""
        return cls(pivots, free, np.ones((len(free), len(pivots) + 1), object))

    def primitive(self) -> Solutions:
        """Each divided by its gcd, with its free unknown positive."""
        vectors = self.vectors.copy()
        for vector in vectors:
            divisor = math.gcd(*vector[::-1]) * (1 if vector[-1] > 0 else -1)
            if divisor != 1:
                vector //= divisor
        return self._replace(vectors=vectors)

    def columns(self) -> Array:
        basis = np.zeros((len(self.pivots) + len(self.free), len(self.free)), object)
        basis[self.pivots] = self.vectors[:, :-1].T
        basis[self.free, np.arange(len(self.free))] = self.vectors[:, -1]
        return basis


def split(unknowns: int, pivots: list[int]) -> tuple[Array, Array]:
    """The pivot unknowns and the free ones."""
    return np.array(pivots, int), np.delete(np.arange(unknowns), pivots)


def by_flint(a: Array) -> Solutions:
    echelon, denominator, rank = to_flint(a).rref()
    pivots, free = split(a.shape[1], pivots_of(echelon, rank))
    vectors = np.full((len(free), rank + 1), -int(denominator), object)
    vectors[:, :-1] = from_flint(echelon)[:rank, free].T
    return Solutions(pivots, free, vectors)
