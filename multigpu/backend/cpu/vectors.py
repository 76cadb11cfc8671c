"""The vector updates of an iteration, by level-1 BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from scipy.linalg.blas import get_blas_funcs

from multigpu.backend.protocol import Array, DType
from multigpu.backend.sparse_protocol import Product, Ratio, Terms


class Vectors:
    def __init__(self, dtype: DType) -> None:
        self._dtype, self._wide = dtype, np.result_type(dtype, np.float64)
        self._axpy = get_blas_funcs("axpy", dtype=dtype)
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
        if out is None and scale == 1 and not others:
            out = first
        elif out is not first or scale != 1:
            out = np.multiply(first, scale, out=out)
        for factor, (_, x) in zip(others, terms[1:], strict=True):
            if out.size:
                self._axpy(x.ravel(), out.ravel(), a=factor)
        return self._dots(out, dots)

    def _dots(self, out: Array, dots: Sequence[Array]) -> Array:
        return np.array([np.vdot(d.astype(self._wide, copy=False), out) for d in dots], self._wide)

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
