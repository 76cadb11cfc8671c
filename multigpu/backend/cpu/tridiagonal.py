"""Batched tridiagonal solves, with pivoting: the twin of ``cuda/kernels/banded_pivoting.cu``.

Many systems are laid end to end as one band matrix, which LAPACK factors in a single call.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.protocol import Array, Breakdown, Tridiagonal, singular_tolerance

_UNKNOWNS_AT_ONCE = 2**15


def solve_tridiagonal(systems: Tridiagonal, *, out: Array) -> Breakdown | None:
    batch, n = out.shape[:-1], out.shape[-1]
    count, step = out.size // n, max(1, _UNKNOWNS_AT_ONCE // n)
    order = _folded_order(n) if systems.periodic else slice(None)
    breakdown = None
    for start in range(0, count, step):
        these = np.unravel_index(np.arange(start, min(start + step, count)), batch)
        dl, d, du, b = (operand[these] for operand in systems[:4])
        rows = _folded(dl, d, du, order) if systems.periodic else _plain(dl, d, du)
        with np.errstate(all="ignore"):
            b[:, order], vanished = _solve(rows, b[:, order])
        out[these] = b
        if breakdown is None and vanished.any():
            system, pivot = np.argwhere(vanished)[0]
            breakdown = Breakdown(start + int(system), int(np.arange(n)[order][pivot]))
    return breakdown


def _plain(dl: Array, d: Array, du: Array) -> Array:
    """rows[k, s, i] is the coefficient of x[i + k - 1] in row i of system s."""
    n = d.shape[1]
    rows = np.zeros((3, *d.shape), d.dtype)
    rows[0, :, 1:] = dl[:, dl.shape[1] - (n - 1) :]
    rows[1] = d
    rows[2, :, :-1] = du[:, : n - 1]
    return rows


def _folded_order(n: int) -> Array:
    """0, n-1, 1, n-2, ...: in this order a periodic system is pentadiagonal."""
    place = np.arange(n)
    return np.where(place % 2, n - 1 - place // 2, place // 2)


def _folded(dl: Array, d: Array, du: Array, order: Array) -> Array:
    n = len(order)
    place = np.argsort(order)
    rows = np.zeros((5, *d.shape), d.dtype)
    with np.errstate(all="ignore"):
        for offset, diagonal in ((-1, dl), (0, d), (1, du)):
            rows[2 + np.roll(place, -offset) - place, :, place] += diagonal[:, :n].T
    return rows


def _solve(rows: Array, b: Array) -> tuple[Array, Array]:
    """The solutions, and a mask of the pivots that vanish."""
    half, n = len(rows) // 2, b.shape[1]
    sizes = np.abs(rows)
    largest = sizes.max(axis=0)
    undefined = ~(np.isfinite(largest) & np.isfinite(b)).all(axis=1)

    # Rows are scaled by powers of two, so that pivots can be compared across them.
    exponent = np.maximum(np.frexp(largest)[1], np.finfo(b.dtype).minexp)
    scale = np.ldexp(np.ones_like(largest), -exponent)
    rows, b = rows * scale, b * scale
    sizes *= scale
    column_size = sizes[half]
    for k in range(1, half + 1):
        np.maximum(column_size[:, k:], sizes[half + k, :, :-k], out=column_size[:, k:])
        np.maximum(column_size[:, :-k], sizes[half - k, :, k:], out=column_size[:, :-k])

    x, vanished = _solve_apart(rows, b, singular_tolerance(n, b.dtype) * column_size, undefined)
    return x, vanished & ~undefined[:, None]


def _solve_apart(rows: Array, b: Array, floor: Array, skipped: Array) -> tuple[Array, Array]:
    """Solve so that no system's NaN or infinity reaches another across the zeros between them."""
    rows[:, skipped], b[skipped], floor[skipped] = 0, 0, 0
    rows[len(rows) // 2, skipped] = 1
    x, vanished = _solve_joined(rows, b, floor)
    singular = vanished.any(axis=1)
    if len(b) > 1 and not np.isfinite(x).all():
        if singular.any():
            x, more = _solve_apart(rows, b, floor, singular)
            vanished |= more
        else:  # a solution overflowed: halve the batch until it is alone
            for part in (slice(len(b) // 2), slice(len(b) // 2, None)):
                x[part], vanished[part] = _solve_apart(
                    rows[:, part], b[part], floor[part], skipped[part]
                )
    x[skipped | singular] = np.nan
    return x, vanished


def _solve_joined(rows: Array, b: Array, floor: Array) -> tuple[Array, Array]:
    half, size = len(rows) // 2, b.size
    rows = rows.reshape(len(rows), size)
    if half == 1 and size > 2:
        gttrf, gttrs = lapack.get_lapack_funcs(("gttrf", "gttrs"), (b,))
        *factors, _ = gttrf(rows[0, 1:], rows[1], rows[2, :-1])
        pivots = factors[1]
        x, _ = gttrs(*factors, b.reshape(size, 1))
    else:
        gbtrf, gbtrs = lapack.get_lapack_funcs(("gbtrf", "gbtrs"), (b,))
        band = np.zeros((3 * half + 1, size), b.dtype, order="F")
        for k in range(-half, half + 1):
            band[2 * half - k] = np.roll(rows[half + k], k)
        band, swaps, _ = gbtrf(band, half, half, overwrite_ab=1)
        pivots = band[2 * half]
        x, _ = gbtrs(band, half, half, b.reshape(size, 1), swaps)
    return x.reshape(b.shape), np.abs(pivots).reshape(b.shape) <= floor
