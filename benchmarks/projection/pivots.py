"""Random pivots, on which ranks agree although each of them runs by itself."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from multigpu.backend.protocol import Array


@lru_cache(1)
def _swaps(n: int) -> Array:
    return np.random.default_rng(0).integers(np.arange(n), n)


class Pivots:
    """Each row of a matrix of order `n` is swapped with a random one that is not above it."""

    def __init__(self, n: int) -> None:
        self._swaps, self._sent = _swaps(n), 0

    def of_panel(self, rows: int, columns: int) -> Array:
        """Return those of a panel that reaches the last row, counted from its own first row."""
        top = len(self._swaps) - rows
        return self._swaps[top : top + columns] - top

    def fill(self, x: Array) -> None:
        """Take a broadcast of several integers on the host for that of the next pivots.

        This is all that the projection assumes about the contents of messages.
        """
        if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.size > 1:
            start, self._sent = self._sent, self._sent + x.size
            if self._sent > len(self._swaps):
                raise ValueError("the ranks broadcast integers that are not pivots")
            x[...] = self._swaps[start : self._sent]
