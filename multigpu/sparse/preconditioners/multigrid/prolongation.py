"""The prolongator from a level's aggregates to its rows."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.operators.rank import Rank
from multigpu.sparse.preconditioners.multigrid.shared import Shared
from multigpu.sparse.preconditioners.multigrid.smoothing import reciprocal


def times(rank: Rank, a: Csr, x: Array) -> Array:
    out = rank.backend.xp.empty((a.height, *x.shape[1:]), x.dtype)
    rank.backend.sparse.product(a)(rank.backend.xp.ascontiguousarray(x), out)
    return out


def tentative(rank: Rank, numbers: Array, shares: Edges, b: Array) -> tuple[Csr, Array]:
    """Factor the near-null vectors as T B, where T is orthonormal on each aggregate.

    `shares` says which aggregates each rank owns. Returns this rank's rows of T and of B. Where
    the vectors are dependent on an aggregate, T has a column of zeros.
    """
    xp, k, grouped = rank.backend.xp, b.shape[1], numbers >= 0
    indptr, kept = csr.offsets(xp, grouped, np.int32), csr.selector(xp, grouped)
    indices = numbers[kept]
    members = Shared.of(
        rank, Csr(indptr, indices, xp.ones(len(indices), b.dtype), shares[-1]), shares
    )
    ghosts, adjoint = members.ghosts(rank), members.adjoint(rank)

    def inner(x: Array, y: Array) -> Array:
        return ghosts.summed(times(rank, adjoint, x.conj() * y))

    def to_rows(x: Array) -> Array:
        return times(rank, members.matrix, ghosts.extended(x))

    q, coarse = b.copy(), xp.zeros((ghosts.height, k, k), b.dtype)
    for j in range(k):
        column = q[:, j : j + 1]
        before = square = inner(column, column).real
        for _ in range(2 * bool(j)):  # Gram-Schmidt is stable if done twice.
            coarse[:, :j, j] += (parts := inner(q[:, :j], column))
            column -= (q[:, :j] * to_rows(parts)).sum(axis=1, keepdims=True)
            square = inner(column, column).real
        lengths = xp.sqrt(square * (square > np.finfo(b.dtype).eps * before))
        coarse[:, j, j] = lengths[:, 0]
        column *= to_rows(reciprocal(lengths).astype(b.dtype))
    columns = indices.astype(csr.index_type(k * shares[-1]))[:, None] * k + xp.arange(k, dtype="i4")
    return Csr(indptr * k, columns.ravel(), q[kept].ravel(), k * shares[-1]), coarse.reshape(-1, k)


def jacobi_step(rank: Rank, a: Csr, strong: Csr, ghosts: Ghosts, weights: Array, b: Array) -> Csr:
    """Return I - diag(weights) A, but with only the `strong` entries, which keeps P sparse.

    For one near-null vector `b`, the others move to the diagonal so that A b stays the same.
    """
    rows, diagonal = csr.rows_of(strong), 1
    if len(strong.data) < len(a.data) or rank.communicator.size > 1:
        whole = ghosts.extended(b)
        weak = (times(rank, a, whole) - times(rank, strong, whole))[:, 0]
        lumped = weights * weak * reciprocal(b[:, 0])
        diagonal = (1 - lumped * (abs(lumped) <= 1))[rows]
    on_diagonal = strong.indices == rows + ghosts.own.start
    return strong._replace(
        data=(on_diagonal * diagonal - weights[rows] * strong.data).astype(a.dtype, copy=False)
    )
