"""A factorization of a symmetric or Hermitian matrix that need not be definite.

Symmetric pivoting would move rows and columns between all workers at every step. Instead the matrix
is mixed by a `Butterfly`, factored by `block_ldl`, and kept. Entries may then grow, so nothing is
taken from the factor unchecked. Solutions are refined against the kept matrix. Probes must show
that no eigenvalue can have changed its sign, and for the determinant that there was little growth.
Otherwise pivoted LU gives solutions and the determinant, and the eigenvalues give the inertia.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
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
from multigpu.dense.measures import Mirror, Scaled, in_range, measure, read
from multigpu.dense.product import product
from multigpu.dense.refinement import refine
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored, by_columns
from multigpu.dense.sweeps import lu_sweeps
from multigpu.runtime.data.arrays import to_numpy
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.execution.executor import executor_of

_QUICK_FROM = {"cpu": 4096, "cuda": 16384}
"""Below this order, LU is as fast."""
_SCHEDULER_FACTOR = 4
"""On a cluster, refining one solution takes as long as is saved up to this multiple of it."""
_MOST_GRADING = 1e4
"""Between the largest entries of two rows. Mixing would cost the smaller one that many digits."""
_LEVELS = 3
_PROBES, _MARGIN = 8, 10
"""All the probes miss the worst direction by this factor about once in 10^7 matrices."""


def zero_threshold(n: int, dtype: np.dtype[Any]) -> float:
    """An eigenvalue counts as zero up to this fraction of the largest in modulus."""
    return 8 * math.sqrt(n) * float(np.finfo(dtype).eps)


class Indefinite:
    def __init__(
        self,
        on: Setting,
        a: Array,
        mirror: Mirror,
        *,
        one_solve: bool = False,
        pivoted: Callable[[], Stored] | None = None,
    ) -> None:
        """`pivoted` gives an LU factorization of `a` that was made before."""
        self._on, self._mirror, self.shape, self.dtype = on, mirror, a.shape, on.dtype
        self._mixing = Butterfly(len(a), _LEVELS)
        self._given: Array = None
        self._a: Scaled | None = None
        self._quick: Stored | None = None
        self._lu: Stored | None = None
        self._backward_error: float | None = None
        try:
            on.run("ldl", partial(self._factor, a, one_solve, pivoted), len(a) ** 3 / 3)
        except BaseException:
            self.close()  # a notebook keeps the traceback, and this object with it
            raise

    @property
    def closed(self) -> bool:
        return self._a is None

    def close(self) -> None:
        for factor in filter(None, (self._quick, self._lu)):
            factor.close()
        self._given = self._a = self._quick = self._lu = None

    def held(self) -> dict[str, int]:
        columns = [c for factor in (self._quick, self._lu) if factor for c in factor.columns]
        return self._on.executor.held([unless_closed(self._a).array, *columns])

    def _factor(self, given: Array, one_solve: bool, pivoted: Callable[[], Stored] | None) -> None:
        self.close()
        on, n = self._on, len(given)
        a = read(on, given, self._mirror)
        self._given, largest = a.array, a.sizes.largest
        a = self._a = in_range(on, a, within=np.finfo(on.dtype).maxexp // 4)
        if pivoted:
            self._lu = pivoted()
            return
        least = _QUICK_FROM[on.executor.backend_name] * (
            _SCHEDULER_FACTOR if one_solve and not on.executor.backend else 1
        )
        if n > (on.block or least - 1) and largest.max() / _MOST_GRADING <= largest.min():
            # B A B^T = B op(B A)
            half = self._mixing.times(on, Term(a.array), a.array.shape)
            mixed = self._mixing.times(on, Term(half, trans=self._mirror), half.shape)
            del half
            try:
                self._quick = Stored.factor(on, block_ldl.method(self._mirror), mixed)
            except np.linalg.LinAlgError:  # a block is singular, or nearly so
                self._quick = None
            del mixed
        if not self._quick:
            self._pivoted()

    def _trusted(self) -> Stored | None:
        """The quick factor, unless probes at its first use show that it may be too far off."""
        a, on, n = unless_closed(self._a), self._on, self.shape[0]
        if self._quick and self._backward_error is None:
            z = np.random.default_rng(0).standard_normal((n, _PROBES)) / math.sqrt(_PROBES)
            x = self._solve_once(on, z)
            residual = combine(on, x.shape, Term(z), Term(product(on, a.array, x), -1))
            # For the factored F = A + E, these estimate the norms of A times F^-1, and of E F^-1.
            condition = a.sizes.one_norm * measure(on, x).frobenius
            drift = measure(on, residual).frobenius
            # No eigenvalue counts as zero, and none crosses zero on the way from F to A.
            if _MARGIN * (drift + condition * zero_threshold(n, on.dtype)) < 1:
                self._backward_error = drift / condition
            else:
                self._quick.close()
                self._quick = None
        return self._quick

    def _pivoted(self) -> Stored:
        """LU of the matrix as it was given."""
        if self._lu is None:
            self._lu = Stored.factor(self._on, PIVOTED_LU, unless_closed(self._given))
        return self._lu

    @contextmanager
    def with_pivoting(self) -> Iterator[tuple[Array, Stored]]:
        """The whole matrix and its LU factorization, which is kept only if it was there before."""
        given, kept = unless_closed(self._given), self._lu
        with (
            nullcontext(kept) if kept else closing(Stored.factor(self._on, PIVOTED_LU, given)) as lu
        ):
            yield given, lu

    def is_quick(self) -> bool:
        return self._trusted() is not None

    def _solve_once(self, on: Setting, b: Array) -> Array:
        factor, mixed = unless_closed(self._quick), self._mixing.times(on, Term(b), b.shape)
        x = factor.solve(mixed, block_ldl.sweeps(self._mirror), check_condition=False)
        return self._mixing.times(on, Term(x), b.shape, undo=True)

    def solve(self, b: Array) -> Array:
        return by_columns(self._solve, b, self.shape[0], self._on.executor, self.dtype)

    def _solve(self, b: Array) -> Array:
        a = unless_closed(self._a)
        if self._trusted():
            on = self._on._replace(
                executor=executor_of(b, factor=self._on.executor), dtype=common_dtype(self, b)
            )
            if (x := refine(on, a, b, partial(self._solve_once, on))) is not None:
                return x
        return self._pivoted().solve(b, lu_sweeps())

    def inverse(self) -> Array:
        return self._pivoted().inverse(lu_sweeps())  # cheaper than refining n solutions

    def slogdet(self) -> tuple[np.inexact[Any], np.floating[Any]]:
        quick, n = self._trusted(), self.shape[0]
        as_good_as_lu = math.sqrt(n) * np.finfo(self.dtype).eps
        if quick and (self._backward_error or 0) <= as_good_as_lu:
            sign, log = quick.summary().slogdet()
            log = type(log)(log - n * math.log(unless_closed(self._a).scale))
        else:
            sign, log = self._pivoted().summary().slogdet()
        return type(sign)(np.sign(sign.real)) if self._mirror == "C" else sign, log

    def inertia(self) -> tuple[int, int, int]:
        a, n = unless_closed(self._a), self.shape[0]
        if quick := self._trusted():
            negative = block_ldl.negative_eigenvalues(quick)
            return n - negative, negative, 0
        values = to_numpy(diagonalize(self._on, a.array, vectors=False)[0])
        limit = zero_threshold(n, self.dtype) * abs(values).max(initial=0)
        positive, negative = int((values > limit).sum()), int((values < -limit).sum())
        return positive, negative, n - positive - negative
