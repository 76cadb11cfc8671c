"""A random orthogonal matrix B that takes a few passes over memory to apply (Parker, 1995).

Level l cuts the rows into 2^l runs, and rotates each row of a run's first half with one of its
second half. After that, a leading block of B A B^T is seldom singular unless A is.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.blas.combination import combine
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import whole_columns
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term


class Butterfly(NamedTuple):
    n: int
    levels: int
    seed: int = 0

    def times(self, grid: Grid, term: Term, *, undo: bool = False) -> DistributedMatrix:
        """Return B times the term, or with `undo` B^T times it."""
        out = combine(grid, whole_columns(grid.placement, term.shape), term)
        levels = [_rotations(self.n, level, self.seed) for level in range(self.levels)]
        for slab in out.slabs:
            for partner, angles in levels[:: -1 if undo else 1]:
                x = out.array(slab, write=True)
                grid.backend.rotate_rows(x, partner, -angles if undo else angles)
        return out

    def around(self, a: DistributedMatrix, *, undo: bool = False) -> DistributedMatrix:
        """Return B A^T B^T, or with `undo` B^T A^T B."""
        half = self.times(a.grid, Term(a), undo=undo)
        return self.times(a.grid, Term(half, trans="T"), undo=undo)


@lru_cache(maxsize=32)
def _rotations(n: int, level: int, seed: int) -> tuple[Array, Array]:
    """Return one level's partners and angles, as `Backend.rotate_rows` takes them."""
    partner, angles = np.arange(n), np.zeros(n)
    drawn = np.random.default_rng([seed, level]).uniform(np.pi / 8, 3 * np.pi / 8, n)
    for start, stop in pairwise(np.arange(2**level + 1) * n >> level):
        half = (stop - start) // 2
        first, second = slice(start, start + half), slice(stop - half, stop)
        partner[first] += stop - half - start
        partner[second] -= stop - half - start
        angles[first], angles[second] = drawn[first], -drawn[first]
    return partner, angles
