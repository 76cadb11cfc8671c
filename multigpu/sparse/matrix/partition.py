"""Where to cut the rows, so that every worker has about as many entries."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.backend.reducing import nearby
from multigpu.backend.select import backend_of, to_host
from multigpu.backend.sparse_protocol import Csr

Edges = tuple[int, ...]
_SAMPLES = 512
_TOLERATED = 1.1
"""Rows stay where they are, to save moving them, unless a worker has this times its share."""


class Census(NamedTuple):
    """A sample of row numbers, with both ends, and how many entries come before each of them."""

    width: int
    dtype: DType
    rows: Array
    entries: Array

    @classmethod
    def of(cls, a: Csr) -> Census:
        (indptr,) = nearby(a.indptr)
        xp = backend_of(indptr).xp
        weights = indptr + xp.arange(a.height + 1)
        steps = xp.asarray(np.arange(_SAMPLES + 1) * (len(a.data) + a.height) // _SAMPLES)
        found = to_host(xp.searchsorted(weights, steps))
        rows = np.union1d(found, np.maximum(found - 1, 0))  # This samples both ends of a long row.
        return cls(a.width, a.dtype, rows, to_host(indptr[xp.asarray(rows)]).astype(np.int64))

    @classmethod
    def joined(cls, parts: Sequence[Census], dtype: DType) -> Census:
        rows, entries = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        for part in parts:
            if part.height:
                rows.append(part.rows[1:] + rows[-1][-1])
                entries.append(part.entries[1:] + entries[-1][-1])
        return cls(parts[0].width, dtype, np.concatenate(rows), np.concatenate(entries))

    @property
    def height(self) -> int:
        return int(self.rows[-1])

    def weights(self, edges: Edges) -> Array:
        """Estimate each block's entries, plus one a row for its part in the vectors."""
        return np.diff(np.interp(edges, self.rows, self.rows + self.entries))

    def edges(self, workers: int, unit: int, present: Edges = ()) -> Edges:
        """Choose balanced edges at multiples of `unit`. No block is empty unless the matrix is."""
        weights = self.rows + self.entries
        rows = np.interp(np.linspace(0, weights[-1], workers + 1), weights, self.rows)
        best = tuple(np.unique(np.rint(rows / unit).astype(np.int64) * unit).tolist())
        if len(best) == 1:
            return 0, 0
        possible = len(set(present)) == len(present) == len(best)
        if possible and not any(edge % unit for edge in present):
            balanced = self.weights(present).max() <= _TOLERATED * self.weights(best).max()
            return present if balanced else best
        return best


def ranges(edges: Edges) -> list[range]:
    return [range(*ends) for ends in pairwise(edges)]


def column_edges(shape: tuple[int, int], edges: Edges, unit: int) -> Edges:
    """Return the edges of a vector that the matrix multiplies: the rows' own, if it is square."""
    count = len(edges) - 1
    if shape[0] == shape[1]:
        return edges
    return tuple(shape[1] // unit * i // count * unit for i in range(count + 1))
