"""The mathematics of stacks ``(..., m, n)``: each function takes one chunk, on one device."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import (
    LOWER,
    STRICTLY_LOWER,
    UPPER,
    WHOLE,
    Array,
    Backend,
    Band,
    DType,
)
from multigpu.backend.select import to_host
from multigpu.dense.conditioning import MARGIN, PROBES
from multigpu.dense.substitution import Sweep, adjoint
from multigpu.errors import NotPositiveDefiniteError, SingularMatrixError, out_of_range


class Chunk(NamedTuple):
    """Part of a stack: where it starts in the whole, and its own leading shape."""

    backend: Backend
    origin: tuple[int, ...]
    batch: tuple[int, ...]
    dtype: DType

    def locate(self, flat: int) -> tuple[int, ...]:
        within = np.unravel_index(flat, self.batch)
        return tuple(start + int(i) for start, i in zip(self.origin, within, strict=True))

    def first(self, mask: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The first true entry of a flat stack: which matrix, globally, and where in it."""
        if not mask.any():
            return None
        matrix, *within = np.unravel_index(int(mask.argmax()), mask.shape)
        return self.locate(int(matrix)), tuple(map(int, within))

    def empty(self, m: int, n: int) -> Array:
        """A flat stack of column-major matrices."""
        return self.backend.xp.empty((math.prod(self.batch), n, m), self.dtype).swapaxes(1, 2)

    def shaped(self, flat: Array) -> Array:
        return flat.reshape(*self.batch, *flat.shape[1:])

    def load(self, name: str, x: Array, band: Band = WHOLE) -> Array:
        """A private, flat copy of the entries that are read."""
        xp, out = self.backend.xp, self.empty(*x.shape[-2:])
        self.shaped(out.swapaxes(1, 2))[...] = x.swapaxes(-2, -1)
        if band != WHOLE:
            self.clear(out, keep=band)
        if found := self.first(~xp.isfinite(out)):
            raise ValueError(
                f"{name} holds NaN or infinity in matrix {found[0]}, at row {found[1][0]}, "
                f"column {found[1][1]}; replace NaN and infinity with numbers"
            )
        return out

    def clear(self, a: Array, *, keep: Band) -> Array:
        xp = self.backend.xp
        offset = xp.arange(a.shape[1])[:, None] - xp.arange(a.shape[2])
        xp.copyto(a, 0, where=(offset < keep.low) | (offset > keep.high))
        return a

    def check_diagonal(self, a: Array) -> None:
        if found := self.first(a.diagonal(0, 1, 2) == 0):
            raise SingularMatrixError(found[1][0], found[0])


def _potrf(chunk: Chunk, a: Array) -> None:
    if a.size and ((failed := chunk.backend.potrf_stack(a)) >= 0).any():
        flat = int((failed >= 0).argmax())
        raise NotPositiveDefiniteError(failed[flat], chunk.locate(flat))


def _getrf(chunk: Chunk, a: Array) -> Array:
    xp = chunk.backend.xp
    if not a.size:
        return xp.tile(xp.arange(a.shape[1]), (len(a), 1))
    order = chunk.backend.getrf_stack(a)
    if found := chunk.first(~xp.isfinite(a.diagonal(0, 1, 2))):
        raise out_of_range(found[0])
    return order


def _substitute(chunk: Chunk, a: Array, x: Array, sweeps: list[Sweep]) -> None:
    for lower, trans, unit, _ in sweeps if x.size else ():
        chunk.backend.trsm_stack(a, x, lower=lower, trans=trans, unit=unit)


def cholesky(chunk: Chunk, upper: bool, a: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", a, LOWER)
    _potrf(chunk, a)
    l = chunk.clear(a, keep=LOWER)
    return [chunk.shaped(l.conj().swapaxes(1, 2) if upper else l)], None


def lu(chunk: Chunk, a: Array) -> tuple[list[Array], Array]:
    """l and u, and p on the host."""
    xp, a = chunk.backend.xp, chunk.load("a", a)
    order, (_, m, n) = to_host(_getrf(chunk, a)), a.shape
    l = chunk.clear(a[:, :, :m].copy(), keep=STRICTLY_LOWER)
    l += xp.eye(m, min(m, n), dtype=a.dtype)
    u = chunk.clear(a[:, :n].copy(), keep=UPPER)
    return [chunk.shaped(l), chunk.shaped(u)], chunk.shaped(np.argsort(order, axis=1))


def solve_triangular(
    chunk: Chunk, band: Band, sweep: Sweep, a: Array, b: Array
) -> tuple[list[Array], None]:
    a, x = chunk.load("a", a, band), chunk.load("b", b)
    if not sweep.unit:
        chunk.check_diagonal(a)
    _substitute(chunk, a, x, [sweep])
    return [chunk.shaped(x)], None


class Worst(NamedTuple):
    rcond: float
    batch_index: tuple[int, ...]


def solve(chunk: Chunk, definite: bool, a: Array, b: Array) -> tuple[list[Array], Worst | None]:
    """The solutions, and the worst condition if any looks bad: see `conditioning`."""
    xp = chunk.backend.xp
    a, b = chunk.load("a", a, LOWER if definite else WHOLE), chunk.load("b", b)
    if not a.size:
        return [chunk.shaped(b)], None
    _, n, k = b.shape
    with np.errstate(all="ignore"):
        norm = xp.minimum(xp.abs(a).sum(axis=1).max(axis=1), np.finfo(a.dtype).max)
    sweeps = [Sweep(True, unit=not definite), Sweep(True, "C") if definite else Sweep(False)]
    if definite:
        _potrf(chunk, a)
    else:
        b = xp.take_along_axis(b, _getrf(chunk, a)[:, :, None], axis=1)
        chunk.check_diagonal(a)

    x, scale = chunk.empty(n, k + PROBES), xp.sqrt(norm)
    probes = np.random.default_rng(0).standard_normal((n, PROBES)).astype(norm.dtype)
    x[:, :, :k], x[:, :, k:] = b, scale[:, None, None] * chunk.backend.asarray(probes)
    _substitute(chunk, a, x, sweeps)
    return [chunk.shaped(x[:, :, :k].copy())], _condition(chunk, a, x[:, :, k:], scale, sweeps)


def _condition(
    chunk: Chunk, a: Array, probed: Array, scale: Array, sweeps: list[Sweep]
) -> Worst | None:
    xp, eps = chunk.backend.xp, np.finfo(a.dtype).eps
    with np.errstate(all="ignore"):
        sums = xp.abs(probed).sum(axis=1)
        if (sums.max(axis=1) * scale * (eps * MARGIN) < 1).all():
            return None
        worst = xp.take_along_axis(probed, sums.argmax(axis=1)[:, None, None], axis=2)
        y = chunk.empty(a.shape[1], 1)
        y[...] = scale[:, None, None] * worst / xp.where(worst == 0, 1, xp.abs(worst))
        _substitute(chunk, a, y, adjoint(sweeps))
        rcond = np.nan_to_num(to_host(1 / (xp.abs(y).max(axis=(1, 2)) * scale)))
    return Worst(float(rcond.min()), chunk.locate(int(rcond.argmin())))
