"""A factorization of a symmetric or Hermitian matrix that need not be definite.

Symmetric pivoting would move rows and columns between all workers at every step. Instead the matrix
is mixed by a `Butterfly`, factored by `block_ldl`, and kept, to refine solutions with. Probes must
show that the factor can be trusted; otherwise LU gives solutions, and eigenvalues the inertia.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense import block_ldl
from multigpu.dense.butterfly import Butterfly
from multigpu.dense.combination import Term, combine
from multigpu.dense.eigh import diagonalize
from multigpu.dense.factor import unless_closed
from multigpu.dense.lu import PIVOTED_LU
from multigpu.dense.measures import Mirror, Scaled, measure, read
from multigpu.dense.product import product
from multigpu.dense.refinement import refine
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored, by_columns
from multigpu.dense.sweeps import lu_sweeps
from multigpu.runtime.arrays import to_numpy
from multigpu.runtime.operands import common_dtype
from multigpu.runtime.site import site_of

_FASTER_THAN_LU_FROM = {"cpu": 4096, "cuda": 16384}
_LEVELS = 3
_PROBES, _MARGIN = 8, 10
"""All the probes miss the worst direction by this factor about once in 10^7 matrices."""


def zero_threshold(n: int, dtype: np.dtype[Any]) -> float:
    """An eigenvalue counts as zero up to this fraction of the largest in modulus."""
    return 8 * math.sqrt(n) * float(np.finfo(dtype).eps)


class Indefinite:
    def __init__(self, on: Setting, a: Array, mirror: Mirror) -> None:
        self._on, self._mirror, self.shape, self.dtype = on, mirror, a.shape, on.dtype
        self._mixing = Butterfly(len(a), _LEVELS)
        self._a: Scaled | None = None
        self._quick: Stored | None = None
        self._lu: Stored | None = None
        on.run("ldl", partial(self._factor, a))

    @property
    def closed(self) -> bool:
        return self._a is None

    def close(self) -> None:
        for factor in filter(None, (self._quick, self._lu)):
            factor.close()
        self._a = self._quick = self._lu = None

    def _factor(self, given: Array) -> None:
        self.close()
        on, n = self._on, len(given)
        a = self._a = read(on, given, self._mirror)
        if n > (on.block or _FASTER_THAN_LU_FROM[on.team().backend] - 1):
            # B A B^T = B op(B A)
            half = self._mixing.times(on, Term(a.array), a.array.shape)
            mixed = self._mixing.times(on, Term(half, trans=self._mirror), half.shape)
            del half
            try:
                self._quick = Stored.factor(on, block_ldl.method(self._mirror), mixed)
            except np.linalg.LinAlgError:  # a block is singular, or nearly so
                self._quick = None
            del mixed
        if not (self._quick and self._is_trusted(a)):
            self._fall_back()

    def _is_trusted(self, a: Scaled) -> bool:
        """Whether the factored matrix is so near `a` as to have its determinant and inertia."""
        on, n, norm = self._on, self.shape[0], a.sizes.one_norm
        z = np.random.default_rng(0).standard_normal((n, _PROBES)) / math.sqrt(_PROBES)
        x = self._solve_once(on, z)
        # For the factored F = A + E, these estimate the norms of F^-1 and of E F^-1.
        inverse = measure(on, x).frobenius
        drift = measure(
            on, combine(on, x.shape, Term(z), Term(product(on, a.array, x), -1))
        ).frobenius
        small_growth = drift <= 10 * n * np.finfo(on.dtype).eps * norm * inverse
        # No eigenvalue counts as zero, and none crosses zero on the way from F to A.
        return bool(
            small_growth and _MARGIN * (drift + inverse * norm * zero_threshold(n, on.dtype)) < 1
        )

    def _fall_back(self) -> Stored:
        """Pivoted LU, of the matrix as it was given."""
        if self._lu is None:
            a, scale, _ = unless_closed(self._a)
            a = a if scale == 1 else combine(self._on, a.shape, Term(a, 1 / scale))
            if self._quick:
                self._quick.close()
            self._quick, self._lu = None, Stored.factor(self._on, PIVOTED_LU, a)
        return self._lu

    def _solve_once(self, on: Setting, b: Array) -> Array:
        factor, mixed = unless_closed(self._quick), self._mixing.times(on, Term(b), b.shape)
        x = factor.solve(mixed, block_ldl.sweeps(self._mirror), check_condition=False)
        return self._mixing.times(on, Term(x), b.shape, undo=True)

    def solve(self, b: Array) -> Array:
        return by_columns(self._solve, b, self.shape[0], self._on.site, self.dtype)

    def _solve(self, b: Array) -> Array:
        a = unless_closed(self._a)
        if self._quick:
            on = self._on._replace(
                site=site_of(b, factor=self._on.site), dtype=common_dtype(self, b)
            )
            if (x := refine(on, a, b, partial(self._solve_once, on))) is not None:
                return x
        return self._fall_back().solve(b, lu_sweeps())

    def inverse(self) -> Array:
        if self._quick:
            return self._solve(combine(self._on, self.shape, diagonal=1))
        return unless_closed(self._lu).inverse(lu_sweeps())

    def slogdet(self) -> tuple[np.inexact[Any], np.floating[Any]]:
        sign, log = unless_closed(self._quick or self._lu).summary().slogdet()
        if self._quick:
            log = type(log)(log - self.shape[0] * math.log(unless_closed(self._a).scale))
        return type(sign)(np.sign(sign.real)) if self._mirror == "C" else sign, log

    def inertia(self) -> tuple[int, int, int]:
        a, n = unless_closed(self._a), self.shape[0]
        if self._quick:
            negative = block_ldl.negative_eigenvalues(self._quick)
            return n - negative, negative, 0
        values = to_numpy(diagonalize(self._on, a.array, vectors=False)[0])
        limit = zero_threshold(n, self.dtype) * abs(values).max(initial=0)
        positive, negative = int((values > limit).sum()), int((values < -limit).sum())
        return positive, negative, n - positive - negative
