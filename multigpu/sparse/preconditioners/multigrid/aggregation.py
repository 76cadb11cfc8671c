"""Grouping strongly connected rows into aggregates, across the ranks' borders.

Their roots are a maximal set of rows at least three steps apart (Bell, Dalton and Olson, SIAM J.
Sci. Comput. 34, 2012). Ties are broken by a hash of the row, so any number of ranks finds the same.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.sparse.matrix import csr
from multigpu.sparse.operators.rank import Rank
from multigpu.sparse.preconditioners.multigrid.smoothing import reciprocal

_KEY_BITS = 52
_STRONG = 0.1
"""A strong entry is at least this share of the largest in its row and column."""
_ENOUGH = 3
"""More rows than this, left over side by side, make an aggregate of their own."""


class Aggregates(NamedTuple):
    numbers: Array
    """Each row's aggregate, or -1 if it has no strong connection."""
    counts: list[int]
    """How many have their root on each rank."""


def strong_entries(rank: Rank, a: Csr, ghosts: Ghosts, diagonal: Array) -> Array:
    """Mark the diagonal, and entries that are not far below the largest of their row and column.

    They are compared as if the diagonal were ones.
    """
    xp, rows = rank.backend.xp, csr.rows_of(a)
    on_diagonal, sizes = (
        a.indices == rows + ghosts.own.start,
        abs(a.data).astype(np.float64, copy=False),
    )
    sizes[on_diagonal] = 0
    roots = xp.sqrt(abs(diagonal).astype(np.float64))
    scales = reciprocal(roots)
    largest = rank.backend.sparse.largest_products(a._replace(data=sizes), ghosts.extended(scales))
    limits = xp.sqrt(_STRONG * largest * scales) * roots
    return (sizes > limits[rows] * ghosts.extended(limits)[a.indices]) | on_diagonal


class _Graph(NamedTuple):
    rank: Rank
    pattern: Csr
    ghosts: Ghosts

    def spread(self, x: Array) -> Array:
        """Return the largest of each row's own value and its neighbours'."""
        return self.rank.backend.sparse.largest_products(self.pattern, self.ghosts.extended(x))

    def count(self, x: Array) -> Array:
        """Return the sum of those."""
        xp, a = self.rank.backend.xp, self.pattern
        ones = a._replace(data=xp.ones(len(a.indices), np.float32))
        out = xp.empty(len(x), np.float32)
        self.rank.backend.sparse.product(ones)(self.ghosts.extended(x.astype(np.float32)), out)
        return out

    def roots(self, keys: Array, passable: Array = 1) -> Array:
        """Choose among the rows whose key is positive. Paths lead only through `passable` rows."""
        roots, communicator = 0 * keys, self.rank.communicator
        while communicator.allreduce(np.array([float(keys.max())]), largest=True)[0]:
            new = (self.spread(self.spread(keys) * passable) == keys) * keys
            roots += new
            keys = keys * (self.spread(self.spread(new) * passable) == 0)
            self.rank.report()
        return roots > 0


def aggregate(rank: Rank, strong: Csr, ghosts: Ghosts) -> Aggregates:
    """`strong` has the strong connections, and the diagonal."""
    xp, graph = rank.backend.xp, _Graph(rank, strong._replace(data=None), ghosts)
    keys = _hashed(xp.arange(rank.rows.start, rank.rows.stop)) * (xp.diff(strong.indptr) > 1)
    first = graph.roots(keys)
    # Where many rows lie between the first aggregates, they get some of their own.
    left = (graph.spread(first.astype(np.float64)) == 0) * (keys > 0)
    roots = first | graph.roots(keys * left * (graph.count(left) > _ENOUGH), left)
    before = xp.cumsum(roots)
    counts = rank.communicator.allgather_objects(int(before[-1]))
    own = (before + float(sum(counts[: rank.communicator.rank]))) * roots
    numbers = graph.spread(own * first)
    numbers += left * graph.spread(own * left)
    numbers += (numbers == 0) * graph.spread(numbers)
    return Aggregates(numbers.astype(csr.index_type(sum(counts))) - 1, counts)


def _hashed(rows: Array) -> Array:
    """Return a different positive float for each row, in an order that looks random."""
    x = rows.astype(np.uint64)
    for _ in range(3):
        x = (x * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)) & np.uint64(2**_KEY_BITS - 1)
        x ^= x >> np.uint64(_KEY_BITS // 2)
    return x.astype(np.float64) + 1
