"""Splitting a Hermitian matrix into two with the eigenvalues below and above a shift (Nakatsukasa
and Higham, SIAM J. Sci. Comput. 35, 2013).

The unitary polar factor of A - shift is its sign, which gives the projector on either side's
invariant subspace. A split is accepted only if the block that it drops is rounding error.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.blas.combination import combine, part_of
from multigpu.dense.blas.measures import (
    Sizes,
    diagonal_of,
    measure,
)
from multigpu.dense.blas.product import product
from multigpu.dense.factorizations.householder import Reflections
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term
from multigpu.dense.spectral.polar import unitary_factor
from multigpu.errors import not_converged

_SHIFTS = 6


class Half(NamedTuple):
    """`matrix` is basis^H (A - shift) basis."""

    matrix: DistributedMatrix
    shift: float
    basis: DistributedMatrix


def bisect(a: DistributedMatrix, diagonal: Array, rest: Sizes, tolerance: float) -> list[Half]:
    """Return the lower half and the upper. `rest` measures `a` without its `diagonal`."""
    grid, rng = a.grid, np.random.default_rng(len(a))
    # This is the standard deviation of the eigenvalues.
    spread = np.sqrt(diagonal.var() + rest.squares.mean())
    for attempt in range(_SHIFTS):
        # The median halves most spectra; the mean is inside any. Either may be an eigenvalue, whose
        # sign would not converge, so step aside.
        centre = diagonal.mean() if attempt else np.median(diagonal)
        shift = float(centre + spread * rng.uniform(-0.01, 0.01) * (1 + attempt) / len(a) ** 0.5)
        distances = abs(diagonal - shift)
        bound = min(np.sqrt((rest.squares + distances**2).sum()), (rest.sums + distances).max())
        shifted = combine(grid, a.shape, Term(a), diagonal=-shift)
        if halves := _split(shifted, float(bound), tolerance, attempt):
            return [Half(matrix, shift, basis) for matrix, basis in halves]
    raise grid.failure(not_converged("the division of the spectrum"))


def _split(
    a: DistributedMatrix, bound: float, tolerance: float, seed: int
) -> list[tuple[DistributedMatrix, DistributedMatrix]]:
    grid, n, sign = a.grid, len(a), unitary_factor(a, bound)
    above = round((n + float(diagonal_of(sign).real.sum(dtype=np.float64))) / 2)
    if not 0 < above < n:
        return []
    # Two steps of subspace iteration find the smaller subspace, and reflections its complement.
    k, side = (above, 1) if 2 * above < n else (n - above, -1)
    projector = combine(
        grid, a.shape, Term(sign, side / 4), Term(sign, side / 4, trans="C"), diagonal=0.5
    )
    del sign
    q = _random(grid, (n, k), seed)
    for columns in (k, n):
        q = Reflections.of(grid, product(grid, projector, q)).q(columns)
    del projector

    b = product(grid, q, product(grid, a, q), ("C", "N"))
    first, second = slice(0, k), slice(k, n)
    if not measure(part_of(b, second, first)).frobenius <= tolerance:
        return []
    return [(_hermitian_part(b, own), part_of(q, slice(n), own)) for own in (second, first)[::side]]


def _hermitian_part(b: DistributedMatrix, span: slice) -> DistributedMatrix:
    size, at = span.stop - span.start, (-span.start, -span.start)
    return combine(b.grid, (size, size), Term(b, 0.5, at), Term(b, 0.5, at, "C"))


def _random(grid: Grid, shape: tuple[int, int], seed: int) -> DistributedMatrix:
    out = DistributedMatrix.empty(grid, grid.distribution(shape))
    rng = grid.backend.xp.random.default_rng(seed * 2**32 + grid.rank)
    for slab in out.slabs:
        out.array(slab, write=True).T[...] = rng.standard_normal(slab.shape[::-1])
    return out
