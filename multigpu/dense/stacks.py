"""Factoring and solving with stacks ``(..., m, n)``: each function takes one chunk of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import (
    LOWER,
    STRICTLY_LOWER,
    UPPER,
    WHOLE,
    Array,
    Band,
    DType,
)
from multigpu.backend.select import to_host
from multigpu.dense.chunk import Chunk
from multigpu.dense.conditioning import MARGIN, PROBES, warn_if_ill_conditioned
from multigpu.dense.sweeps import CHOLESKY_SWEEPS, Sweep, adjoint, lu_sweeps
from multigpu.errors import NotPositiveDefiniteError, out_of_range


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


def _substitute(chunk: Chunk, a: Array, x: Array, sweeps: Sequence[Sweep]) -> None:
    for sweep in sweeps if x.size else ():
        chunk.backend.trsm_stack(a, x, lower=sweep.lower, trans=sweep.trans, unit=sweep.unit)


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


def slogdet(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    xp, a = chunk.backend.xp, chunk.load("a", a)
    order, diagonal = _getrf(chunk, a), a.diagonal(0, 1, 2)
    # Each cycle of the permutation has one row that is its least; every other row is a swap.
    least = rows = xp.broadcast_to(xp.arange(a.shape[1]), order.shape)
    for _ in range(a.shape[1].bit_length()):
        least = xp.minimum(least, xp.take_along_axis(least, order, axis=1))
        order = xp.take_along_axis(order, order, axis=1)
    odd, sizes = (least != rows).sum(axis=1) % 2, xp.abs(diagonal)
    with np.errstate(divide="ignore"):
        sign = (diagonal / xp.where(sizes == 0, 1, sizes)).prod(axis=1) * (1 - 2 * odd) + 0
        log = xp.log(sizes.astype(np.float64)).sum(axis=1)
    return [chunk.shaped(sign.astype(a.dtype)), chunk.shaped(log.astype(sizes.dtype))], None


class Worst(NamedTuple):
    rcond: float
    batch_index: tuple[int, ...]


def warn_of_worst(reports: Sequence[tuple[object, Worst | None]], dtype: DType) -> None:
    if worst := min((report for _, report in reports if report), default=None):
        warn_if_ill_conditioned(worst.rcond, float(np.finfo(dtype).eps), worst.batch_index)


def inv(chunk: Chunk, a: Array) -> tuple[list[Array], Worst | None]:
    return solve(chunk, "gen", a, chunk.backend.xp.eye(a.shape[-1], dtype=chunk.dtype))


def solve(chunk: Chunk, kind: str, a: Array, b: Array) -> tuple[list[Array], Worst | None]:
    """The solutions, and the worst condition if any looks bad: see `conditioning`."""
    xp, definite = chunk.backend.xp, kind == "pos"
    a, b = chunk.load("a", a, WHOLE if kind == "gen" else LOWER), chunk.load("b", b)
    if kind in ("sym", "her"):
        mirror = chunk.clear(a.copy(), keep=STRICTLY_LOWER).swapaxes(1, 2)
        a += mirror.conj() if kind == "her" else mirror
    if kind == "her":
        chunk.drop_imaginary_diagonal(a)
    if not a.size:
        return [chunk.shaped(b)], None
    _, n, k = b.shape
    with np.errstate(all="ignore"):
        norm = xp.minimum(xp.abs(a).sum(axis=1).max(axis=1), np.finfo(a.dtype).max)
    sweeps = CHOLESKY_SWEEPS if definite else lu_sweeps()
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
    chunk: Chunk, a: Array, probed: Array, scale: Array, sweeps: Sequence[Sweep]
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
