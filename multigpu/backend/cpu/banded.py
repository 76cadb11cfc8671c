"""Batched band solves, with pivoting: the twin of ``cuda/kernels/banded_pivoting.cu``.

Tridiagonal systems go to a compiled loop. Those with a wider band, which periodic ones have too,
are laid end to end as one band matrix, which LAPACK factors in a single call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.cpu.process import keep_temporaries
from multigpu.backend.protocol import Array, Banded, Breakdown

_UNKNOWNS_AT_ONCE = 15 * 2**10
"""With a power of two, the rows of a transposed copy would compete for the same cache lines."""
_SYSTEMS_AT_ONCE = 24
"""Fewer tridiagonal systems than this do not fill the compiled loop's vector instructions."""


def solve_banded(problem: Banded, *, out: Array) -> Breakdown | None:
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
    breakdown, start = None, 0
    for these in _slabs(batch, max(_SYSTEMS_AT_ONCE if narrow else 1, _UNKNOWNS_AT_ONCE // n)):
        *diagonals, b = (operand[these] for operand in operands)
        with np.errstate(all="ignore"):
            x, doubt = _solve_narrow(diagonals, b) if narrow else _solve_wide(diagonals, b, order)
            if doubt.min() <= problem.tolerance:
                vanished = _vanished(x, doubt, problem.tolerance)
                x[vanished.any(axis=1)] = np.nan
                if breakdown is None and vanished.any():
                    system, pivot = np.argwhere(vanished)[0].tolist()
                    pivot = pivot if order is None else int(order[pivot])
                    breakdown = Breakdown(start + system, pivot)
        out[these] = x.reshape(b.shape)
        start += len(x)
    return breakdown


def _slabs(batch: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Cut a batch, in C order, into views of at most `most` systems."""
    axis = next(i for i in range(len(batch)) if math.prod(batch[i + 1 :]) <= most)
    step = most // math.prod(batch[axis + 1 :])
    for outer in np.ndindex(batch[:axis]):
        for start in range(0, batch[axis], step):
            yield *outer, slice(start, start + step)


def _vanished(x: Array, doubt: Array, tolerance: float) -> Array:
    """Return a mask of the pivots that vanish. The arrays are (systems, n)."""
    sizes = np.abs(x)
    spread = np.square(sizes / sizes.max(axis=1, keepdims=True)).mean(axis=1, keepdims=True)
    exact = (doubt == 0).any(axis=1, keepdims=True)
    return doubt <= np.where(exact, 0, tolerance * np.nan_to_num(spread, nan=1))


def _solve_narrow(diagonals: list[Array], b: Array) -> tuple[Array, Array]:
    from multigpu.backend.cpu import tridiagonal  # Numba takes a while to import

    n = b.shape[-1]
    work = np.empty((4, n + 1, b.size // n), b.dtype)
    rows = np.moveaxis(work.reshape(4, n + 1, *b.shape[:-1]), 1, -1)
    _place(diagonals, rows[:3, ..., :n])
    rows[3, ..., :n], work[:, n] = b, 0
    doubt = np.empty(work.shape[1:], b.real.dtype)
    tridiagonal.solve(*work, doubt)
    return work[3, 1:].T, doubt[1:].T


def _solve_wide(diagonals: list[Array], b: Array, order: Array | None) -> tuple[Array, Array]:
    """Given an `order`, the systems are periodic, and their pivots come in that order."""
    n = b.shape[-1]
    x = b.copy().reshape(-1, n)
    if order is None:
        rows = np.empty((len(diagonals), *b.shape), b.dtype)
        _place(diagonals, rows)
        return _solve(rows.reshape(len(rows), -1, n), x)
    x[:, order], doubt = _solve(_folded([v.reshape(-1, n) for v in diagonals], order), x[:, order])
    return x, doubt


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


def _solve(rows: Array, b: Array) -> tuple[Array, Array]:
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
    doubt[undefined] = np.inf
    return x, doubt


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
    x[skipped | singular | ~np.isfinite(x).all(axis=1)] = np.nan
    return x, doubt


def _solve_joined(rows: Array, b: Array, sizes: Array) -> tuple[Array, Array]:
    """x, and for each pivot: 0 if it vanishes, its relative size if it is a last one, or inf."""
    half, size = len(rows) // 2, b.size
    rows = rows.reshape(len(rows), size)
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
