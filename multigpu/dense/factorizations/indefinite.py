"""A factorization of a symmetric or Hermitian matrix that need not be definite.

Symmetric pivoting would move rows and columns between all workers at every step. Instead the matrix
is mixed by a `Butterfly`, factored by `block_ldl`, and kept. Entries may then grow, so nothing is
taken from the factor unchecked. Solutions are refined against the kept matrix. Probes must show
that no eigenvalue can have changed its sign, and for the determinant that there was little growth.
Otherwise pivoted LU gives solutions and the determinant, and the eigenvalues give the inertia.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import Mirror, Scaled, in_range, measure, read
from multigpu.dense.blas.product import product
from multigpu.dense.factorizations import block_ldl
from multigpu.dense.factorizations.butterfly import Butterfly
from multigpu.dense.factorizations.triangles import Summary, Triangles
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.solvers.refinement import refine
from multigpu.dense.spectral.spectrum import diagonalize

_QUICK_FROM = {"cpu": 4096, "cuda": 16384}
"""Below this order, LU is as fast."""
_MOST_GRADING = 1e4
"""Two rows may differ in size by this factor. Mixing costs the smaller one that many digits."""
_LEVELS = 3
_PROBES, _MARGIN = 8, 10
"""All the probes miss the worst direction by this factor about once in 10^7 matrices."""


def zero_threshold(n: int, dtype: np.dtype[Any]) -> float:
    """An eigenvalue counts as zero up to this fraction of the largest in modulus."""
    return 8 * math.sqrt(n) * float(np.finfo(dtype).eps)


class Quick(NamedTuple):
    """What the caller knows of a factor that the probes have accepted."""

    summary: Summary
    scale: float
    backward_error: float


class Indefinite(NamedTuple):
    a: Scaled
    unscaled: DistributedMatrix | None
    """The matrix as it was given, if `a` differs from that."""
    quick: Triangles | None = None
    blocks: DistributedMatrix | None = None
    backward_error: float = math.inf

    @classmethod
    def of(cls, grid: Grid, given: Tiled, mirror: Mirror, *, factors: bool = True) -> Indefinite:
        """Keep the matrix, and its quick factor if that is worth making and can be trusted."""
        copy, placement = read(grid, given, mirror), grid.placement
        a = in_range(copy, within=np.finfo(grid.dtype).maxexp // 4)
        plain = cls(a, None if a is copy else copy.matrix)
        n, largest = given.shape[0], copy.sizes.largest
        least = placement.block if placement.asked else _QUICK_FROM[placement.backend] - 1
        if not (factors and n > least and largest.max() / _MOST_GRADING <= largest.min()):
            return plain
        # B A B^T = B op(B A)
        mixed = plain.mixing.times(grid, Term(a.matrix))
        mixed = plain.mixing.times(grid, Term(mixed, trans=mirror))
        try:
            quick, blocks = block_ldl.factor(grid, mixed, mirror)
        except np.linalg.LinAlgError:  # A block is singular, or nearly so.
            return plain
        del mixed
        return plain._replace(quick=quick, blocks=blocks)._probed() or plain

    def _probed(self) -> Indefinite | None:
        """Return this with its backward error, unless probes show that it may be too far off."""
        a, grid = self.a.matrix, self.a.matrix.grid
        z = np.random.default_rng(0).standard_normal((len(a), _PROBES)) / math.sqrt(_PROBES)
        x = self._solve_once(probes := Chunked.replicated(z))
        residual = combine(grid, x.shape, Term(probes), Term(product(grid, a, x), -1))
        # For the factored F = A + E, these estimate the norms of A times F^-1, and of E F^-1.
        condition = self.a.sizes.one_norm * measure(x).frobenius
        drift = measure(residual).frobenius
        # No eigenvalue counts as zero, and none crosses zero on the way from F to A.
        trusted = _MARGIN * (drift + condition * zero_threshold(len(a), a.dtype)) < 1
        return self._replace(backward_error=drift / condition) if trusted else None

    @property
    def given(self) -> DistributedMatrix:
        return self.a.matrix if self.unscaled is None else self.unscaled

    @property
    def mixing(self) -> Butterfly:
        return Butterfly(len(self.a.matrix), _LEVELS)

    @property
    def summary(self) -> Quick | None:
        return Quick(self.quick.summary, self.a.scale, self.backward_error) if self.quick else None

    def solve(self, b: Tiled) -> DistributedMatrix | None:
        """Return the refined solution, or None if it takes pivoted LU."""
        return refine(self.a, b, self._solve_once) if self.quick else None

    def _solve_once(self, b: Tiled) -> DistributedMatrix:
        assert self.quick
        grid = self.a.matrix.grid
        x, _ = self.quick.solve(self.mixing.times(grid, Term(b)), grid.dtype)
        return self.mixing.times(grid, Term(x), undo=True)

    def inertia(self) -> tuple[int, int, int]:
        a, n = self.a.matrix, len(self.a.matrix)
        if self.quick and self.blocks is not None:
            negative = block_ldl.negative_eigenvalues(self.quick.matrix, self.blocks)
            return n - negative, negative, 0
        values = diagonalize(a.grid, a, vectors=False).values
        limit = zero_threshold(n, a.dtype) * abs(values).max(initial=0)
        positive, negative = int((values > limit).sum()), int((values < -limit).sum())
        return positive, negative, n - positive - negative
