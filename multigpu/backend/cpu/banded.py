"""Batched band solves, with pivoting: the twin of ``cuda/kernels/banded_pivoting.cu``.

Many systems are laid end to end as one band matrix, which LAPACK factors in a single call.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.cpu.process import keep_temporaries
from multigpu.backend.protocol import Array, Banded, Breakdown

_UNKNOWNS_AT_ONCE = 2**14


def solve_banded(problem: Banded, *, out: Array) -> Breakdown | None:
    keep_temporaries()
    out, *operands = (
        np.moveaxis(x, problem.axis, -1)[None] for x in (out, *problem.diagonals, problem.b)
    )
    batch, n = out.shape[:-1], out.shape[-1]
    operands = [
        np.broadcast_to(x, (*batch, n if x.shape[-1] == 1 else x.shape[-1])) for x in operands
    ]
    count, step = out.size // n, max(1, _UNKNOWNS_AT_ONCE // n)
    order = _folded_order(n) if problem.periodic else slice(None)
    breakdown = None
    for start in range(0, count, step):
        these = np.unravel_index(np.arange(start, min(start + step, count)), batch)
        *diagonals, b = (operand[these] for operand in operands)
        with np.errstate(all="ignore"):
            rows = _folded(diagonals, _folded_order(n)) if problem.periodic else _plain(diagonals)
            b[:, order], vanished = _solve(rows, b[:, order], problem.tolerance)
        out[these] = b
        if breakdown is None and vanished.any():
            system, pivot = np.argwhere(vanished)[0]
            breakdown = Breakdown(start + int(system), int(np.arange(n)[order][pivot]))
    return breakdown


def _plain(diagonals: list[Array]) -> Array:
    """rows[half + k, s, i] is the coefficient of x[i + k] in row i of system s."""
    half = len(diagonals) // 2
    count, n = diagonals[half].shape
    rows = np.zeros((len(diagonals), count, n), diagonals[half].dtype)
    for k, diagonal in enumerate(diagonals, start=-half):
        inside = max(n - abs(k), 0)
        if k < 0:
            rows[half + k, :, n - inside :] = diagonal[:, diagonal.shape[1] - inside :]
        else:
            rows[half + k, :, :inside] = diagonal[:, :inside]
    return rows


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


def _solve(rows: Array, b: Array, tolerance: float) -> tuple[Array, Array]:
    """The solutions, and a mask of the pivots that vanish."""
    half = len(rows) // 2
    sizes = np.abs(rows)
    largest = sizes.max(axis=0)
    undefined = ~(np.isfinite(largest) & np.isfinite(b)).all(axis=1)

    # Rows are scaled by powers of two, so that pivots can be compared across them.
    info, bits = np.finfo(b.dtype), largest.view(f"i{largest.itemsize}")
    bits &= -(1 << info.nmant)  # leaves the exponent
    scale = 0.5 / np.maximum(largest, info.tiny, out=largest)
    rows *= scale
    b *= scale
    sizes *= scale
    column_size = sizes[half]
    for k in range(1, half + 1):
        np.maximum(column_size[:, k:], sizes[half + k, :, :-k], out=column_size[:, k:])
        np.maximum(column_size[:, :-k], sizes[half - k, :, k:], out=column_size[:, :-k])

    x, doubt = _solve_apart(rows, b, column_size, undefined)
    limit: Array = 0
    if (doubt <= tolerance).any():
        sizes = np.abs(x)
        spread = np.square(sizes / sizes.max(axis=1, keepdims=True)).mean(axis=1, keepdims=True)
        exact = (doubt == 0).any(axis=1, keepdims=True)
        limit = np.where(exact, 0, tolerance * np.nan_to_num(spread, nan=1))
    vanished = (doubt <= limit) & ~undefined[:, None]
    x[vanished.any(axis=1)] = np.nan
    return x, vanished


def _solve_apart(rows: Array, b: Array, sizes: Array, skipped: Array) -> tuple[Array, Array]:
    """Solve so that no system's NaN or infinity reaches another across the zeros between them."""
    rows[:, skipped], b[skipped], sizes[skipped] = 0, 0, 1
    rows[len(rows) // 2, skipped] = 1
    x, doubt = _solve_joined(rows, b, sizes)
    singular = (doubt == 0).any(axis=1)
    if len(b) > 1 and not np.isfinite(x).all():
        if singular.any():
            x, again = _solve_apart(rows, b, sizes, singular)
            doubt[~singular] = again[~singular]
        else:  # a solution overflowed: halve the batch until it is alone
            for part in (slice(len(b) // 2), slice(len(b) // 2, None)):
                x[part], doubt[part] = _solve_apart(
                    rows[:, part], b[part], sizes[part], skipped[part]
                )
    x[skipped | singular] = np.nan
    return x, doubt


def _solve_joined(rows: Array, b: Array, sizes: Array) -> tuple[Array, Array]:
    """x, and for each pivot: 0 if it vanishes, its relative size if it is a last one, or inf."""
    half, size = len(rows) // 2, b.size
    rows = rows.reshape(len(rows), size)
    if half == 1 and size > 2:
        gttrf, gttrs = lapack.get_lapack_funcs(("gttrf", "gttrs"), (b,))
        *factors, _ = gttrf(rows[0, 1:], rows[1], rows[2, :-1])
        pivots, last = factors[1], np.append(factors[0] == 0, True)
        x, _ = gttrs(*factors, b.reshape(size, 1))
    else:
        gbtrf, gbtrs = lapack.get_lapack_funcs(("gbtrf", "gbtrs"), (b,))
        band = np.zeros((3 * half + 1, size), b.dtype, order="F")
        for k in range(-half, half + 1):
            band[2 * half - k] = np.roll(rows[half + k], k)
        band, swaps, _ = gbtrf(band, half, half, overwrite_ab=1)
        pivots, last = band[2 * half], ~band[2 * half + 1 :].any(axis=0)
        x, _ = gbtrs(band, half, half, b.reshape(size, 1), swaps)
    pivots, sizes, eps = np.abs(pivots), sizes.ravel(), np.finfo(b.dtype).eps
    doubt = np.where(last, pivots / sizes, np.inf)
    doubt[(pivots <= eps * sizes) | (doubt <= 16 * eps)] = 0
    return x.reshape(b.shape), doubt.reshape(b.shape)
