"""A random orthogonal matrix B that takes a few passes over memory to apply (Parker, 1995).

Level l cuts the rows into 2^l runs, and rotates each row of a run's first half with one of its
second half. After that, a leading block of B A B^T is seldom singular unless A is.
"""

from __future__ import annotations

from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.dense.combination import Term, combine
from multigpu.dense.setting import Setting
from multigpu.runtime.data.regions import Region


class Butterfly(NamedTuple):
    n: int
    levels: int
    seed: int = 0

    def times(
        self, on: Setting, term: Term, shape: tuple[int, int], *, undo: bool = False
    ) -> Array:
        """B times the term, or with `undo` B^T."""
        return combine(on, shape, term, then=partial(self._mix, undo))

    def around(self, on: Setting, a: Array, *, undo: bool = False) -> Array:
        """B A^T B^T, or with `undo` B^T A^T B."""
        return self.times(
            on, Term(self.times(on, Term(a), a.shape, undo=undo), trans="T"), a.shape, undo=undo
        )

    def _mix(self, undo: bool, backend: Backend, region: Region, out: Array) -> None:
        for level in range(self.levels)[:: -1 if undo else 1]:
            partner, angles = _rotations(self.n, level, self.seed)
            backend.rotate_rows(out, partner, -angles if undo else angles)


@lru_cache(maxsize=32)
def _rotations(n: int, level: int, seed: int) -> tuple[Array, Array]:
    """As `Backend.rotate_rows` takes them."""
    partner, angles = np.arange(n), np.zeros(n)
    drawn = np.random.default_rng([seed, level]).uniform(np.pi / 8, 3 * np.pi / 8, n)
    for start, stop in pairwise(np.arange(2**level + 1) * n >> level):
        half = (stop - start) // 2
        first, second = slice(start, start + half), slice(stop - half, stop)
        partner[first] += stop - half - start
        partner[second] -= stop - half - start
        angles[first], angles[second] = drawn[first], -drawn[first]
    return partner, angles
