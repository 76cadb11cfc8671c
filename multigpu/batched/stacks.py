"""Factoring and solving with stacks ``(..., m, n)``: each function takes one chunk of one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.entries import drop_imaginary_diagonal
from multigpu.backend.exponents import are_tiny, lifted_trsm, shift_in_place
from multigpu.backend.fused_protocol import Triangle
from multigpu.backend.protocol import (
    LOWER,
    STRICTLY_LOWER,
    STRICTLY_UPPER,
    UPPER,
    WHOLE,
    Array,
    Band,
    DType,
)
from multigpu.backend.reducing import all_true, along, any_true, nearby
from multigpu.backend.select import backend_of, to_host
from multigpu.batched.chunk import Chunk
from multigpu.batched.determinants import from_pivots
from multigpu.batched.fusing import fused_first
from multigpu.batched.probes import MARGIN, PROBES, warn_if_ill_conditioned
from multigpu.errors import NotPositiveDefiniteError, determinant_overflow, out_of_range, overflow
from multigpu.runtime.monitoring.telemetry import named


def band_of(triangle: Triangle) -> Band:
    """Return the entries that are read."""
    bands = (STRICTLY_UPPER, STRICTLY_LOWER) if triangle.unit else (UPPER, LOWER)
    return bands[triangle.lower]


def _potrf(chunk: Chunk, a: Array) -> None:
    if a.size and ((failed := chunk.backend.potrf_stack(a)) >= 0).any():
        flat = int((failed >= 0).argmax())
        raise NotPositiveDefiniteError(failed[flat], chunk.locate(flat))


def _getrf(chunk: Chunk, a: Array) -> Array:
    xp = chunk.backend.xp
    if not a.size:
        return xp.tile(xp.arange(a.shape[1]), (len(a), 1))
    order = chunk.backend.getrf_stack(a)
    (diagonal,) = nearby(a.diagonal(0, 1, 2))
    if found := chunk.first(~np.isfinite(diagonal)):
        raise out_of_range(found[0])
    return order


def _substitute(chunk: Chunk, a: Array, x: Array, sweeps: Sequence[Triangle]) -> None:
    tiny_pivots = any_true(are_tiny(*nearby(a.diagonal(0, 1, 2))))
    for sweep in sweeps if x.size else ():
        trsm = partial(
            chunk.backend.trsm_stack, lower=sweep.lower, trans=sweep.trans, unit=sweep.unit
        )
        if tiny_pivots and not sweep.unit:
            lifted_trsm(chunk.backend.xp, trsm, a, x, sweep.trans != "N")
        else:
            trsm(a, x)


def _solution(chunk: Chunk, x: Array, shifts: Any) -> Array:
    shift_in_place(chunk.backend.xp, x, shifts)
    chunk.check_finite(x, "the solution")
    return chunk.shaped(x)


@named("cholesky")
@fused_first("cholesky")
def cholesky(chunk: Chunk, upper: bool, a: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", a, LOWER)
    shifts = chunk.make_safe(a)
    _potrf(chunk, a)
    chunk.unshift(l := chunk.clear(a, keep=LOWER), shifts // 2, "the factor")
    return [chunk.shaped(l.conj().swapaxes(1, 2) if upper else l)], None


@named("lu")
@fused_first("lu")
def lu(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    xp, a = chunk.backend.xp, chunk.load("a", a)
    shifts = chunk.make_safe(a)
    order, (_, m, n) = to_host(_getrf(chunk, a)), a.shape
    l = chunk.clear(a[:, :, :m].copy(), keep=STRICTLY_LOWER)
    l += xp.eye(m, min(m, n), dtype=a.dtype)
    chunk.unshift(u := chunk.clear(a[:, :n].copy(), keep=UPPER), shifts, "U")
    return [chunk.shaped(x) for x in (chunk.backend.asarray(np.argsort(order, axis=1)), l, u)], None


@named("solve_triangular")
@fused_first("solve_triangular")
def solve_triangular(chunk: Chunk, sweep: Triangle, a: Array, b: Array) -> tuple[list[Array], None]:
    a, x = chunk.load("a", a, band_of(sweep)), chunk.load("b", b)
    if not sweep.unit:
        chunk.check_diagonal(a)
    if not x.size:
        return [chunk.shaped(x)], None
    shifts = (0 if sweep.unit else chunk.make_safe(a)) - chunk.make_safe(x, sides=True)
    _substitute(chunk, a, x, [sweep])
    return [_solution(chunk, x, shifts)], None


@named("slogdet")
def slogdet(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    return determinant(chunk, True, a)


@named("det")
def det(chunk: Chunk, a: Array) -> tuple[list[Array], None]:
    return determinant(chunk, False, a)


@fused_first("determinant")
def determinant(chunk: Chunk, logarithm: bool, a: Array) -> tuple[list[Array], None]:
    """Return the determinants, or with `logarithm` their signs and logarithms."""
    a = chunk.load("a", a)
    shifts = chunk.make_safe(a)
    order, diagonal = nearby(_getrf(chunk, a), a.diagonal(0, 1, 2))
    xp = backend_of(diagonal).xp
    # Each cycle of the permutation has one row that is its least; every other row is a swap.
    least = rows = xp.broadcast_to(xp.arange(a.shape[1]), order.shape)
    for _ in range(a.shape[1].bit_length()):
        least = xp.minimum(least, xp.take_along_axis(least, order, axis=1))
        order = xp.take_along_axis(order, order, axis=1)
    odd, excess = along("sum", least != rows, 1) % 2, xp.asarray(np.ravel(shifts) * a.shape[1])
    results = from_pivots(xp, diagonal, odd, excess, logarithm=logarithm)
    if not logarithm and (found := chunk.first(~xp.isfinite(results[0]))):
        raise determinant_overflow(found[0], a.dtype)
    return [chunk.shaped(chunk.backend.asarray(x)) for x in results], None


class Worst(NamedTuple):
    rcond: float
    batch_index: tuple[int, ...]


def warn_of_worst(reports: Sequence[Worst | None], dtype: DType) -> None:
    if worst := min(filter(None, reports), default=None):
        warn_if_ill_conditioned(worst.rcond, float(np.finfo(dtype).eps), worst.batch_index)


@named("inv")
@fused_first("inv")
def inv(chunk: Chunk, a: Array) -> tuple[list[Array], Worst | None]:
    return _solve(chunk, "gen", a, chunk.backend.xp.eye(a.shape[-1], dtype=chunk.dtype))


@named("solve")
@fused_first("solve")
def solve(chunk: Chunk, kind: str, a: Array, b: Array) -> tuple[list[Array], Worst | None]:
    return _solve(chunk, kind, a, b)


def _solve(chunk: Chunk, kind: str, a: Array, b: Array) -> tuple[list[Array], Worst | None]:
    """Return the solutions, and the worst condition if the `probes` make any look bad."""
    xp, definite = chunk.backend.xp, kind == "pos"
    a, b = chunk.load("a", a, WHOLE if kind == "gen" else LOWER), chunk.load("b", b)
    if kind in ("sym", "her"):
        mirror = chunk.clear(a.copy(), keep=STRICTLY_LOWER).swapaxes(1, 2)
        a += mirror.conj() if kind == "her" else mirror
    if kind == "her":
        drop_imaginary_diagonal(chunk.backend, a)
    if not a.size:
        return [chunk.shaped(b)], None
    _, n, k = b.shape
    shifts = chunk.make_safe(a) - chunk.make_safe(b, sides=True)
    with np.errstate(all="ignore"):
        (norm,) = nearby(xp.abs(a).sum(axis=1).max(axis=1))
    scale = xp.asarray(np.sqrt(np.minimum(norm, np.finfo(a.dtype).max)))
    sweeps = Triangle(True, unit=not definite), Triangle(definite, "C" if definite else "N")
    if definite:
        _potrf(chunk, a)
    else:
        b = xp.take_along_axis(b, _getrf(chunk, a)[:, :, None], axis=1)
        chunk.check_diagonal(a)

    x = chunk.empty(n, k + PROBES)
    probes = np.random.default_rng(0).standard_normal((n, PROBES)).astype(norm.dtype)
    x[:, :, :k], x[:, :, k:] = b, scale[:, None, None] * chunk.backend.asarray(probes)
    _substitute(chunk, a, x, sweeps)
    solutions = _solution(chunk, x[:, :, :k].copy(), shifts)
    return [solutions], _condition(chunk, a, x[:, :, k:], scale, sweeps)


def _condition(
    chunk: Chunk, a: Array, probed: Array, scale: Array, sweeps: Sequence[Triangle]
) -> Worst | None:
    xp, eps = chunk.backend.xp, np.finfo(a.dtype).eps
    with np.errstate(all="ignore"):
        sums = xp.abs(probed).sum(axis=1)
        growth, size = nearby(sums.max(axis=1), scale)
        if all_true(growth * size * (eps * MARGIN) < 1):
            return None
        worst = xp.take_along_axis(probed, along("argmax", sums, 1)[:, None, None], axis=2)
        y = chunk.empty(a.shape[1], 1)
        y[...] = scale[:, None, None] * worst / xp.where(worst == 0, 1, xp.abs(worst))
        adjoint = [s._replace(trans="C" if s.trans == "N" else "N") for s in reversed(sweeps)]
        _substitute(chunk, a, y, adjoint)
        rcond = np.nan_to_num(to_host(1 / (xp.abs(y).max(axis=(1, 2)) * scale)))
    return Worst(float(rcond.min()), chunk.locate(int(rcond.argmin())))


@named("matmul")
@fused_first("matmul")
def matmul(chunk: Chunk, a: Array, b: Array) -> tuple[list[Array], None]:
    c = chunk.backend.matmul_stack(a, b)
    if c.size and (found := chunk.first_not_finite(c.reshape(-1, *c.shape[-2:]))):
        chunk.load("a", a)
        chunk.load("b", b)
        raise overflow(f"product {found[0]}", c.dtype)
    return [c], None


@named("norm")
@fused_first("norm")
def norm(chunk: Chunk, kind: str, a: Array) -> tuple[list[Array], None]:
    """`kind` is "fro", or says whether the largest sum is of "columns" or of "rows"."""
    xp, a = chunk.backend.xp, chunk.load("a", a)
    if not a.size:
        return [xp.zeros(chunk.batch, np.finfo(a.dtype).dtype)], None
    shifts, sizes = chunk.normalize(a), xp.abs(a)
    sums = (sizes * sizes if kind == "fro" else sizes).sum(axis=2 if kind == "rows" else 1)
    norms = xp.sqrt(sums.sum(axis=1)) if kind == "fro" else sums.max(axis=1)
    chunk.unshift(norms[:, None], shifts, "the norm")
    return [chunk.shaped(norms)], None


@named("qr")
def qr(chunk: Chunk, with_q: bool, a: Array) -> tuple[list[Array], None]:
    backend, a = chunk.backend, chunk.load("a", a)
    (_, m, n), k, xp = a.shape, min(a.shape[1:]), chunk.backend.xp
    if not a.size:
        q, r = chunk.shaped(chunk.empty(m, k)), chunk.shaped(chunk.empty(k, n))
        return [r, q] if with_q else [r], None
    shifts = chunk.normalize(a)
    tau = backend.geqrf_stack(a)[:, :, None]
    chunk.unshift(r := chunk.clear(a[:, :k].copy(), keep=UPPER), shifts, "R")
    if not with_q:
        return [chunk.shaped(r)], None
    # Q = (I - V T V^H) I[:, :k], where T = (I + diag(tau) triu(V^H V, 1))^-1 diag(tau)
    eye = xp.eye(m, k, dtype=a.dtype)
    v = chunk.clear(a[:, :, :k], keep=STRICTLY_LOWER) + eye
    adjoint = v.conj().swapaxes(1, 2)
    y = chunk.copied(tau * adjoint[:, :, :k])
    backend.trsm_stack(chunk.copied(tau * (adjoint @ v)), y, lower=False, unit=True)
    return [chunk.shaped(r), chunk.shaped(eye - v @ y)], None


@named("eigh")
@fused_first("eigh")
def eigh(chunk: Chunk, vectors: bool, a: Array) -> tuple[list[Array], None]:
    a = chunk.load("a", a, LOWER)
    drop_imaginary_diagonal(chunk.backend, a)
    if a.size:
        shifts = chunk.normalize(a)
        values = chunk.backend.eigh_stack(a, vectors=vectors)
        chunk.unshift(values, shifts, "an eigenvalue")
    else:
        values = chunk.backend.xp.empty(a.shape[:2], np.finfo(a.dtype).dtype)
    return [chunk.shaped(x) for x in (values, a)[: 1 + vectors]], None
