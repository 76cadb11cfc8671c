"""The eigenpairs near an end of a dense Hermitian matrix's spectrum, by iteration.

Chebyshev filters need only products. Where the wanted eigenvalues are close together beside the
matrix's norm, as a stiffness matrix's are, a Cholesky factor of the shifted matrix takes over.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import LOWER, Array
from multigpu.dense.blas.combination import add, add_diagonal
from multigpu.dense.blas.measures import in_range, read
from multigpu.dense.blas.sweeps import sides_for, substitute
from multigpu.dense.context import Context
from multigpu.dense.cost import Cost
from multigpu.dense.factorizations import cholesky
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Axis, Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.spectral.spectrum import Spectrum
from multigpu.dense.spectral.subsets import ByIndex, ByValue, Subset
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.problems import (
    SLACK,
    for_eigenpairs,
    full_accuracy,
    rescaled,
)
from multigpu.dense.subspace.projections import Solution
from multigpu.dense.subspace.survey import Survey
from multigpu.dense.subspace.tiles import TUNING, Shares, TileOperator, cost_in_place
from multigpu.dense.subspace.wanted import Wanted
from multigpu.errors import NotPositiveDefiniteError, not_converged

_FROM_ORDER = {"cpu": 768, "cuda": 4096}
"""One device finds all eigenpairs of a matrix of this order as soon as a few."""
_WIDEST_SHARE = 1 / 12
"""A block of more than this share of the order is no quicker than the whole decomposition."""
_FIRST_COUNT = 24
_LEAST_PRODUCTS = 200
_VALUE_EPSILONS = 16
"""A converged Ritz value is within about so many epsilons of the matrix's norm."""
_FACTORIZATIONS, _STEPS_WITH_FACTORS = 12, 100


def _wanted(subset: ByIndex, n: int) -> Wanted:
    """Return all eigenvalues from the nearer end up to the last of the subset."""
    lowest = subset.stop <= n - subset.start
    return Wanted(subset.stop if lowest else n - subset.start, lowest, not lowest)


def _is_few(count: int, n: int, backend: str) -> bool:
    return Wanted(count, True, False).block(TUNING[backend]) <= _WIDEST_SHARE * n


def cost_if_it_pays(context: Context, n: int, subset: Subset) -> Cost | None:
    backend = context.executor.backend_name
    count = _wanted(subset, n).k if isinstance(subset, ByIndex) else 1
    if not _is_few(count, n if context.spread else n - _FROM_ORDER[backend], backend):
        return None
    count = count if isinstance(subset, ByIndex) else _FIRST_COUNT
    cost = cost_in_place(context, (n, n), Wanted(count, True, False))
    return cost._replace(matrices=cost.matrices + 3 / 2, style="cubic")


def solve(grid: Grid, given: Tiled, subset: Subset, vectors: bool) -> Spectrum:
    """Raises `ConvergenceError` once the whole decomposition would be the quicker way on."""
    n, (p, q) = given.shape[0], grid.placement.grid
    one_tile_each = None if grid.paged else Distribution(Axis.even(n, p), Axis.even(n, q))
    matrix, scale, _ = in_range(read(grid, given, "C", into=one_tile_each))
    search = _Search(matrix)
    if isinstance(subset, ByIndex):
        found = search.converged(wanted := _wanted(subset, n))
        first = (n - wanted.k) * wanted.highest
        subset = ByIndex(subset.start - first, subset.stop - first)
    else:
        found = search.covering(subset.shifted(round(np.log2(scale))))
    assert found
    values, x = rescaled(found.values, 1, scale, grid.dtype), found.vectors[0]
    if isinstance(subset, ByValue):
        values = _snapped(values, subset, search.accuracy / scale)
    these = slice(*subset.among(values))
    v = search.a.right.as_matrix(x[:, these]) if vectors else None
    return Spectrum(values[these], v, "iteration")


def _snapped(values: Array, subset: ByValue, accuracy: float) -> Array:
    """Put each value that cannot be told from an end of the subset on that end."""
    for end in subset if subset.high - subset.low > 2 * accuracy else ():
        near = abs(values.astype(np.float64) - end) <= accuracy
        if near.any():
            rounded = values.dtype.type(end)
            values[near] = rounded if float(rounded) <= end else np.nextafter(rounded, -np.inf)
    return values


def _given_up(grid: Grid) -> Exception:
    return grid.failure(not_converged("the search for a few eigenvalues"))


class _Search:
    def __init__(self, matrix: DistributedMatrix) -> None:
        grid = self._grid = matrix.grid
        self._matrix, self.a = matrix, TileOperator(grid, matrix)
        self._blocks = Blocks(grid.backend, grid.world, grid.dtype)
        with grid.task("eigh", "survey"):
            self._survey = Survey.of(self._blocks, self.a)
        self.accuracy = _VALUE_EPSILONS * self._blocks.eps * self._survey.norm

    def covering(self, subset: ByValue) -> Solution:
        """Ask for ever more eigenvalues from the nearer end, until one lies beyond the subset."""
        survey, n, backend = self._survey, len(self._matrix), self._grid.backend.name
        below, above = survey.share_below(subset.high), survey.share_above(subset.low)
        lowest = (below, subset.high - survey.low) <= (above, survey.high - subset.low)
        k = _FIRST_COUNT if _is_few(_FIRST_COUNT, n, backend) else 2
        while min(below, above) < _WIDEST_SHARE and _is_few(k, n, backend):
            limit = subset.high if lowest else subset.low
            if found := self.converged(Wanted(k, lowest, not lowest), limit):
                return found
            k *= 3
        raise _given_up(self._grid)

    def converged(self, wanted: Wanted, limit: float | None = None) -> Solution | None:
        """Return None as soon as none of the wanted eigenvalues can lie beyond a `limit`."""
        grid, n, sign = self._grid, len(self._matrix), 1 if wanted.lowest else -1
        rtol = full_accuracy(n, grid.dtype)
        iteration = for_eigenpairs(self._blocks, self.a, self._survey, wanted, rtol)
        # The filters may take as many flops as a few factorizations would.
        budget = max(_LEAST_PRODUCTS * wanted.block(self.a.tuning), n / 2)
        inverse, steps_left = _ShiftedInverse(self._matrix, self.a.right, sign), _STEPS_WITH_FACTORS
        while iteration.goes_on and steps_left:
            if iteration.products > budget:
                inverse.follow(iteration.values[::sign], iteration.norm)
                iteration.precondition, iteration.inverts = inverse.solve, True
                steps_left -= 1
            with grid.task("eigh", "iterate", len(iteration.residuals)):
                iteration.step()
            # A Ritz value is never further out than the eigenvalue of its number.
            innermost = iteration.values[::sign][wanted.k - 1]
            if limit is not None and sign * (innermost - limit) <= rtol * iteration.norm:
                return None
        if not iteration.has_converged(SLACK):
            raise _given_up(grid)
        return iteration.solution()


class _ShiftedInverse:
    """The Cholesky factor of sign (A - shift), for a shift just beyond the wanted end."""

    def __init__(self, a: DistributedMatrix, shares: Shares, sign: int) -> None:
        self._a, self._shares, self._sign = a, shares, sign
        self._factor: DistributedMatrix | None = None
        self._shift, self._tried_at, self._left = 0.0, np.inf, _FACTORIZATIONS

    def follow(self, values: Array, norm: float) -> None:
        """Factor again if the Ritz `values`, from the end inwards, allow a much nearer shift."""
        least = 16 * full_accuracy(len(self._a), self._a.dtype) * norm
        distance = max(abs(values[-1] - values[0]) / 4, least)
        if self._factor and 16 * distance > min(abs(values[0] - self._shift), self._tried_at):
            return
        self._factor, self._tried_at = None, distance
        while not self._factor:
            if not self._left:
                raise _given_up(self._a.grid)
            self._shift, self._left = values[0] - self._sign * distance, self._left - 1
            self._factor, distance = self._factored(), 8 * distance

    def _factored(self) -> DistributedMatrix | None:
        grid, shape = self._a.grid, self._a.shape
        distribution = Distribution.cyclic(shape, grid.placement.block, grid.placement.grid)
        factor = DistributedMatrix.empty(grid, distribution, zeroed=True, band=LOWER)
        add(Term(self._a, self._sign, band=LOWER), factor)
        add_diagonal(factor, -self._sign * self._shift)
        try:
            cholesky.factor_in_place(factor)
        except NotPositiveDefiniteError:  # An eigenvalue lies beyond the shift.
            return None
        return factor

    def solve(self, r: Array) -> Array:
        assert self._factor
        x = sides_for(self._factor, (len(self._a), r.shape[1]), self._a.dtype)
        add(Term(self._shares.as_matrix(r)), x)
        substitute(self._factor, cholesky.SWEEPS, x)
        return self._shares.as_block(x)
