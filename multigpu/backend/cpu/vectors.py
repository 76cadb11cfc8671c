"""The vector updates of an iteration.

They are compiled loops, since waking BLAS's threads for each takes longer than the arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from multigpu.backend.cpu import sparse_loops
from multigpu.backend.protocol import Array, DType
from multigpu.backend.sparse_protocol import Product, Ratio, Terms


class Vectors:
    def __init__(self, dtype: DType) -> None:
        self._dtype, self._wide = dtype, np.result_type(dtype, np.float64)
        self._recorded: list[float] = []
        self._halted = False

    def _value(self, ratio: Ratio) -> Array:
        value = ratio.constant
        for over, under in zip_longest(ratio.over, ratio.under, fillvalue=(np.float64(1),)):
            value = value * (over[0] / under[0])
        return self._dtype.type(value)

    @np.errstate(all="ignore")
    def combine(self, out: Array, terms: Terms, dots: Sequence[Array]) -> Array:
        scale, *others = factors = [self._value(ratio) for ratio, _ in terms]
        self._halted = self._halted or not np.isfinite(factors).all()
        if self._halted:
            return np.zeros(len(dots), self._wide)
        first = terms[0][1]
        if out is None:
            return self._dots(first, dots)
        if out is not first:
            out[...] = first
        if not others and scale != 1:
            out *= scale
        for factor, (_, x) in zip(others, terms[1:], strict=True):
            sparse_loops.update(out.ravel(), scale, factor, x.ravel())
            scale = self._dtype.type(1)
        return self._dots(out, dots)

    def _dots(self, out: Array, dots: Sequence[Array]) -> Array:
        sums = np.zeros(len(dots), self._wide)
        for i, d in enumerate(dots):
            sparse_loops.add_dot(d.ravel(), out.ravel(), sums[i:])
        return sums

    def multiply(self, a: Product, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        if self._halted:
            return np.zeros(len(dots), self._wide)
        a(x, out)
        return self._dots(out, dots)

    def record(self, value: Array, enough: float) -> None:
        if not self._halted:
            self._recorded.append(float(abs(value[0])))
            self._halted = not enough < self._recorded[-1] < np.inf

    def read(self) -> tuple[list[float], bool]:
        recorded, self._recorded = self._recorded, []
        return recorded, self._halted

    def resume(self) -> None:
        self._halted = False
