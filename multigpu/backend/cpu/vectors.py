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
    def __init__(self, dtype: DType, width: int) -> None:
        self._dtype, self._wide = dtype, np.result_type(dtype, np.float64)
        self._recorded: list[Array] = []
        self._halted, self._ones = np.zeros(width, bool), np.ones(width, dtype)

    def _value(self, ratio: Ratio) -> Array:
        value = ratio.constant
        for over, under in zip_longest(ratio.over, ratio.under, fillvalue=np.float64(1)):
            value = value * (over / under)
        return (value * self._ones).astype(self._dtype, copy=False)

    @np.errstate(all="ignore")
    def combine(self, out: Array, terms: Terms, dots: Sequence[Array]) -> Array:
        scale, *others = factors = [self._value(ratio) for ratio, _ in terms]
        self._halted |= ~np.isfinite(factors).all(axis=0)
        first, halted = terms[0][1], np.flatnonzero(self._halted)
        if len(halted) == len(scale):
            return np.zeros((len(dots), len(scale)), self._wide)
        if out is None:
            return self._dots(first, dots)
        kept = out[:, halted] if len(halted) else None
        if out is not first:
            out[...] = first
        if not others and (scale != 1).any():
            out *= scale
        for factor, (_, x) in zip(others, terms[1:], strict=True):
            sparse_loops.update(out.ravel(), scale, factor, x.ravel())
            scale = self._ones
        if kept is not None:
            out[:, halted] = kept
        return self._dots(out, dots)

    def _dots(self, out: Array, dots: Sequence[Array]) -> Array:
        sums = np.zeros((len(dots), len(self._ones)), self._wide)
        for d, own in zip(dots, sums, strict=True):
            sparse_loops.add_dot(d.ravel(), out.ravel(), own)
        return sums

    def multiply(self, a: Product, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        if self._halted.all():
            return np.zeros((len(dots), len(self._ones)), self._wide)
        a(x, out)
        return self._dots(out, dots)

    def project(self, basis: Array, w: Array, out: Array) -> None:
        out[...] = (basis @ w.conj()).conj()[:, None] if w.ndim == 1 else self._dots(w, basis)

    @np.errstate(all="ignore")
    def subtract(self, basis: Array, over: Array, under: Array, w: Array, *, lower: bool) -> Array:
        inverses = np.where(under == 0, 0, 1 / under.real)
        factors = (-over * inverses).astype(self._dtype)
        if w.ndim == 1:
            w += factors[:, 0] @ basis
        for v, factor in zip(basis, factors, strict=True) if w.ndim == 2 else ():
            sparse_loops.update(w.ravel(), self._ones, factor, v.ravel())
        if lower:
            w *= np.sqrt(inverses[-1]).astype(w.real.dtype)
        return self._dots(w, [w])

    def record(self, value: Array, enough: Array) -> None:
        if not self._halted.all():
            self._recorded.append(values := np.where(self._halted, -1, abs(value)))
            self._halted |= ~((enough < values) & (values < np.inf))

    def read(self) -> tuple[Array, bool]:
        recorded, self._recorded = self._recorded, []
        return np.reshape(recorded, (-1, len(self._ones))), bool(self._halted.all())

    def resume(self) -> None:
        self._halted[:] = False
