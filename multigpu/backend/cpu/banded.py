"""Batched band solves, with pivoting: the twin of ``cuda/kernels/banded_pivoting.cu``.

Tridiagonal systems go to a compiled loop. Those with a wider band, which periodic ones have too,
go to `general_bands`.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend.cpu.general_bands import first_singular, has_grown, slabs, solve_rows
from multigpu.backend.cpu.process import keep_temporaries
from multigpu.backend.protocol import Array, Banded, Breakdown, Findings

_UNKNOWNS_AT_ONCE = 15 * 2**10
"""With a power of two, the rows of a transposed copy would compete for the same cache lines."""
_SYSTEMS_AT_ONCE = 24
"""Fewer tridiagonal systems than this do not fill the compiled loop's vector instructions."""


def solve_banded(problem: Banded, *, out: Array) -> Findings:
    keep_temporaries()
    out, *operands = (
        np.moveaxis(x, problem.axis, -1)[None] for x in (out, *problem.diagonals, problem.b)
    )
    batch, n = out.shape[:-1], out.shape[-1]
    operands = [
        np.broadcast_to(x, (*batch, n if x.shape[-1] == 1 else x.shape[-1])) for x in operands
    ]
    narrow = len(problem.diagonals) == 3 and not problem.periodic
    order = _folded_order(n) if problem.periodic else None
    breakdown, grown, start = None, list[Array](), 0
    for these in slabs(batch, max(_SYSTEMS_AT_ONCE if narrow else 1, _UNKNOWNS_AT_ONCE // n)):
        *diagonals, b = (operand[these] for operand in operands)
        with np.errstate(all="ignore"):
            x, doubt, large = (
                _solve_narrow(diagonals, b) if narrow else _solve_wide(diagonals, b, order)
            )
            found = first_singular(x[:, :, None], doubt, problem.tolerance)
        if found and not breakdown:
            pivot = found.pivot if order is None else int(order[found.pivot])
            breakdown = Breakdown(start + found.system, pivot)
        out[these] = x.reshape(b.shape)
        grown.append(large)
        start += len(x)
    return Findings(breakdown, np.flatnonzero(np.concatenate(grown)))


def _solve_narrow(diagonals: list[Array], b: Array) -> tuple[Array, Array, Array]:
    from multigpu.backend.cpu import tridiagonal  # Numba takes a while to import

    n = b.shape[-1]
    work = np.empty((4, n + 1, b.size // n), b.dtype)
    rows = np.moveaxis(work.reshape(4, n + 1, *b.shape[:-1]), 1, -1)
    _place(diagonals, rows[:3, ..., :n])
    rows[3, ..., :n], work[:, n] = b, 0
    doubt, sizes = np.empty(work.shape[1:], b.real.dtype), np.zeros((2, b.size // n), b.real.dtype)
    tridiagonal.solve(*work, doubt, sizes)
    return work[3, 1:].T, doubt[1:].T, has_grown(*sizes)


def _solve_wide(diagonals: list[Array], b: Array, order: Array | None) -> tuple[Array, ...]:
    """Given an `order`, the systems are periodic, and their pivots come in that order."""
    n = b.shape[-1]
    x = b.copy().reshape(-1, n)
    if order is None:
        rows = np.empty((len(diagonals), *b.shape), b.dtype)
        _place(diagonals, rows)
        return _solve(rows.reshape(len(rows), -1, n), x)
    x[:, order], *rest = _solve(_folded([v.reshape(-1, n) for v in diagonals], order), x[:, order])
    return x, *rest


def _place(diagonals: list[Array], rows: Array) -> None:
    """Set rows[half + k, ..., i] to the coefficient of x[i + k] in row i of each system."""
    half, n = len(diagonals) // 2, rows.shape[-1]
    for k, diagonal in enumerate(diagonals, start=-half):
        row, inside = rows[half + k], max(n - abs(k), 0)
        if k < 0:
            row[..., : n - inside] = 0
            row[..., n - inside :] = diagonal[..., diagonal.shape[-1] - inside :]
        else:
            row[..., :inside], row[..., inside:] = diagonal[..., :inside], 0


def _folded_order(n: int) -> Array:
    """0, n-1, 1, n-2, ...: in this order a periodic system has twice the band, and no corners."""
    place = np.arange(n)
    return np.where(place % 2, n - 1 - place // 2, place // 2)


def _folded(diagonals: list[Array], order: Array) -> Array:
    half, place = len(diagonals) // 2, np.argsort(order)
    rows = np.zeros((4 * half + 1, *diagonals[0].shape), diagonals[0].dtype)
    for k, diagonal in enumerate(diagonals, start=-half):
        rows[2 * half + np.roll(place, -k) - place, :, place] += diagonal.T
    return rows


def _solve(rows: Array, b: Array) -> tuple[Array, ...]:
    x, *rest = solve_rows(rows, len(rows) // 2, b[:, :, None])
    return x[:, :, 0], *rest


@np.errstate(all="ignore")
def matmul_tridiagonal(problem: Banded, *, out: Array) -> None:
    dl, d, du, x, y = (
        np.moveaxis(v, problem.axis, -1) for v in (*problem.diagonals, problem.b, out)
    )
    np.multiply(d, x, out=y)
    if (inside := y.shape[-1] - 1) > 0:
        y[..., 1:] += dl[..., -inside:] * x[..., :-1]
        y[..., :-1] += du[..., :inside] * x[..., 1:]
    if problem.periodic:
        y[..., 0] += dl[..., 0] * x[..., -1]
        y[..., -1] += du[..., -1] * x[..., 0]
