"""Which eigenvalues an iteration looks for, and how many vectors that takes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.subspace.operators import Tuning

KEPT_BLOCKS, _BLOCKS = 2, 4
"""A restart keeps so many blocks of Ritz vectors, and the basis has room for so many blocks."""


class Wanted(NamedTuple):
    """The k lowest eigenvalues, or the k highest. With both, the k largest in modulus."""

    k: int
    lowest: bool
    highest: bool

    def block(self, tuning: Tuning) -> int:
        """Return the number of vectors that are improved at one end, at first."""
        least = self.k + max(2, self.k // 8)
        return -(-least // tuning.grain) * tuning.grain

    def capacity(self, block: int, size: int) -> int:
        """Return the most vectors in the basis, for a matrix of order `size`."""
        return min(size, _BLOCKS * block * (self.lowest + self.highest))

    def vectors(self, block: int, size: int) -> int:
        """Return about the most vectors that one side holds: two bases, and a few blocks."""
        return 7 * self.capacity(block, size) // 2

    def ends(self, each: int, among: int) -> Array:
        """Return the indices of so many ascending values at each wanted end."""
        index = np.arange(among)
        return index[self.lowest & (index < each) | self.highest & (index >= among - each)]
