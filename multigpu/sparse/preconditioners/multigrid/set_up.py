"""Making the levels, as one task on each worker."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np
import scipy.linalg

from multigpu.backend.protocol import Array
from multigpu.backend.reducing import all_finite, first_true
from multigpu.backend.select import to_host
from multigpu.backend.sparse_protocol import Csr
from multigpu.errors import SingularMatrixError, out_of_range
from multigpu.sparse.matrix import csr, moving
from multigpu.sparse.matrix.algebra import local_product
from multigpu.sparse.matrix.block import check_finite
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.operators.csr_operator import CsrPart
from multigpu.sparse.operators.rank import Rank
from multigpu.sparse.preconditioners.multigrid import aggregation, prolongation
from multigpu.sparse.preconditioners.multigrid.hierarchy import Hierarchy, Level, coarser
from multigpu.sparse.preconditioners.multigrid.shared import Shared
from multigpu.sparse.preconditioners.multigrid.smoothing import Smoother, radius_of, reciprocal

_SOLVED_UP_TO = 200
_GATHERED_BELOW = {"cpu": 2000, "cuda": 20_000}
"""A level of fewer rows goes to one rank, since its products are quicker than their exchanges."""
_LEAST_COARSENING = 0.8
_MOST_TERMS, _MOST_FILL = 24, 5
"""A smoothed prolongator is dropped if a product has so many terms, or entries, for each of A's."""
_NOISE_EPSILONS = 8

Sizes = list[tuple[int, int]]
"""Each level's rows and entries."""


class ZeroDiagonalError(SingularMatrixError):
    """The smoother divides by the diagonal, although the matrix itself may be nonsingular."""

    def __str__(self) -> str:
        return (
            f"amg needs a diagonal without zeros, and row {self.index} has one; if that row is "
            "empty, put 1 on its diagonal"
        )


def build(
    rank: Rank, part: CsrPart, earlier: Hierarchy | None, near_null: moving.Rows | None = None
) -> tuple[list[Hierarchy], Sizes]:
    """With an `earlier` hierarchy of the same pattern, its aggregates are kept."""
    part.block.check_finite("A")
    block = replace(part.block, matrix=csr.unblocked(part.block.matrix).astype(rank.dtype))
    a = Shared(block, part.halo, part.tally.ghosts, rank.edges)
    diagonal = csr.diagonal(block.matrix, block.below)
    if (row := first_true(diagonal == 0)) is not None:
        raise ZeroDiagonalError(block.rows[row])
    hierarchy, sizes = Hierarchy([], first_true(diagonal.real <= 0) is None), Sizes()
    b = _near_null(rank, near_null)
    kept = [level.aggregates for level in earlier.levels] if earlier else []
    noise = abs(diagonal).astype(np.float64) * (_NOISE_EPSILONS * float(np.finfo(rank.dtype).eps))
    own: Rank | None = rank
    while own:
        sizes.append((own.edges[-1], _total(own, len(a.matrix.data))))
        ghosts = a.ghosts(own)
        inverse = reciprocal(diagonal)
        if not all_finite(inverse):
            raise out_of_range()
        level = Level(a, inverse, 1, next(iter(kept[len(hierarchy.levels) :]), None))
        hierarchy.levels.append(level)
        if own.communicator.size == 1 and own.edges[-1] <= _SOLVED_UP_TO:
            level.solver = rank.backend.asarray(_generalized_inverse(a.matrix, diagonal))
            break
        level.radius = radius_of(own, a.matrix, ghosts, inverse)
        if not (coarse := _coarsen(own, level, diagonal, b)):
            break
        assert level.prolongator
        noise = _restricted_noise(own, level, noise)
        (rows, b), own = coarse, coarser(own, level.prolongator.shares)
        if own:
            a = Shared.of(own, rows, own.edges)
            diagonal = csr.diagonal(a.matrix, a.block.below)
            # An aggregate that is a whole floating body has only rounding errors for a diagonal.
            diagonal *= abs(diagonal) > noise
    # The first rank may have taken long over the small levels, and may have failed.
    rank.communicator.allreduce(np.zeros(1))
    return [hierarchy], sizes


def _total(rank: Rank, count: int) -> int:
    return int(rank.communicator.allreduce(np.array([count], np.int64))[0])


def _near_null(rank: Rank, given: moving.Rows | None) -> Array:
    if not given:
        return rank.backend.xp.ones((len(rank.rows), 1), rank.dtype)
    b = moving.contiguous(rank.backend, given, rank.dtype)
    check_finite("near_null", b, rank.rows.start)
    b = b if b.ndim == 2 else b[:, None]
    largest = rank.largest(b)
    if not largest.all():
        raise ValueError(f"column {largest.argmin()} of near_null is zero; leave it out")
    return b / rank.backend.asarray(largest.astype(np.finfo(b.dtype).dtype))


def _coarsen(rank: Rank, level: Level, diagonal: Array, b: Array) -> tuple[Csr, Array] | None:
    """Give the level its prolongator. Returns this rank's rows of the next matrix, and of its
    near-null vectors, or None if that would hardly be smaller."""
    backend, a, ghosts, k = rank.backend, level.a.matrix, level.a.ghosts(rank), b.shape[1]
    strong = a
    if k == 1:  # With several vectors, a node's unknowns must stay together, however weakly tied.
        marks = aggregation.strong_entries(rank, a, ghosts, diagonal)
        strong = a if first_true(~marks) is None else csr.select(a, marks)
        del marks
    numbers, counts = aggregates = level.aggregates or aggregation.aggregate(rank, strong, ghosts)
    if not 0 < k * sum(counts) < _LEAST_COARSENING * rank.edges[-1]:
        return None
    if k * sum(counts) < _GATHERED_BELOW[backend.name] or not all(counts):
        counts = [sum(counts)] + [0] * (len(counts) - 1)
    shares = tuple(accumulate(counts, initial=0))

    # Smoothing makes the vectors meet the boundary conditions.
    smoother = Smoother(rank, a, ghosts, level.inverse, level.radius)
    (x := smoother.extended(b))[ghosts.own] = b
    b = smoother.smoothed(0 * b, x)[ghosts.own]
    t, coarse_b = prolongation.tentative(rank, numbers, shares, b)
    # P = (I - omega D^-1 A) T
    weights = 4 / 3 / level.radius * level.inverse
    step = prolongation.jacobi_step(rank, a, strong, ghosts, weights, b)
    del strong
    p = local_product(backend, step, level.a.needed(rank, t))
    del step
    level.aggregates, shares = aggregates, tuple(k * edge for edge in shares)
    rows = _projected(rank, level, p, shares, k * _total(rank, len(a.data)))
    rows = rows or _projected(rank, level, t, shares, math.inf)
    assert rows
    return rows, coarse_b


def _projected(rank: Rank, level: Level, p: Csr, shares: Edges, limit: float) -> Csr | None:
    """Give the level this prolongator, and return this rank's rows of P^H A P.

    Returns None if that fills in beyond a multiple of `limit`, as it does on a random graph.
    """
    a, needed = level.a.matrix, level.a.needed(rank, p)
    terms = rank.backend.xp.diff(needed.indptr)[a.indices].sum(dtype=np.int64)
    if _total(rank, int(terms)) > _MOST_TERMS * limit:
        return None
    image = local_product(rank.backend, a, needed)
    if _total(rank, len(image.data)) > _MOST_FILL * limit:
        return None
    level.prolongator = Shared.of(rank, p, shares)
    level.restrictor = level.prolongator.adjoint(rank)
    rank.report()
    rows = level.prolongator.galerkin(rank, level.restrictor, image)
    return None if _total(rank, len(rows.data)) > _MOST_FILL * limit else rows


def _restricted_noise(rank: Rank, level: Level, noise: Array) -> Array:
    """Return the rounding errors that the next level's diagonal takes over from this one's."""
    assert level.prolongator and level.restrictor
    squares = level.restrictor._replace(data=abs(level.restrictor.data).astype(noise.dtype) ** 2)
    return level.prolongator.ghosts(rank).summed(prolongation.times(rank, squares, noise))


def _generalized_inverse(a: Csr, diagonal: Array) -> Array:
    """A singular matrix, as of a floating body, loses the directions that are only rounding."""
    dense, a = np.zeros((a.height, a.width), np.result_type(a.dtype, float)), csr.on_host(a)
    dense[csr.rows_of(a), a.indices] = a.data
    roots = np.sqrt(abs(to_host(diagonal).astype(dense.dtype)))
    scales = reciprocal(roots)
    inverse = scipy.linalg.pinv(
        scales[:, None] * dense * scales, rtol=np.finfo(a.dtype).eps ** 0.75
    )
    return np.ascontiguousarray(scales[:, None] * inverse * scales, a.dtype)
