"""Band systems of any width, laid end to end as one band matrix for a single call of LAPACK.

They are given as `rows`, where rows[lower + d, s, i] is the coefficient of x[i + d] in row i of
system s. The right-hand sides are (systems, n, k).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import lapack

from multigpu.backend.protocol import GROWTH_BITS, Array, Breakdown, Findings, GeneralBands

_ENTRIES_AT_ONCE = 2**18


def solve_general_bands(problem: GeneralBands) -> tuple[Array, Findings]:
    batch, (n, k), core = (1, *problem.batch), problem.b.shape[-2:], 2 + bool(problem.order)
    parts = [np.broadcast_to(x, (*batch, *x.shape[-core:])) for x in problem.parts]
    b, out = np.broadcast_to(problem.b, (*batch, n, k)), np.empty((*batch, n, k), problem.b.dtype)
    width, breakdown, grown, start = problem.lower + problem.upper + 1, None, list[Array](), 0
    for these in slabs(batch, max(1, _ENTRIES_AT_ONCE // (n * (width + k)))):
        sides = b[these].copy()
        rows = np.zeros((width, *sides.shape[:-1]), b.dtype)
        (_place_blocks if problem.order else _place_band)(
            rows, *(x[these] for x in parts), lower=problem.lower
        )
        with np.errstate(all="ignore"):
            x, doubt, large = solve_rows(
                rows.reshape(width, -1, n), problem.lower, sides.reshape(-1, n, k)
            )
            found = first_singular(x, doubt, problem.tolerance)
        if found and not breakdown:
            breakdown = Breakdown(start + found.system, found.pivot)
        out[these] = x.reshape(sides.shape)
        grown.append(large)
        start += len(x)
    return out[0], Findings(breakdown, np.flatnonzero(np.concatenate(grown)))


def _place_band(rows: Array, ab: Array, *, lower: int) -> None:
    n = ab.shape[-1]
    for d, row in enumerate(rows, start=-lower):
        row[..., max(-d, 0) : n - max(d, 0)] = ab[
            ..., len(rows) - 1 - lower - d, max(d, 0) : n + min(d, 0)
        ]


def _place_blocks(rows: Array, *parts: Array, lower: int) -> None:
    count, m = parts[1].shape[-3:-1]
    for side, part in enumerate(parts, start=-1):
        within = slice(max(-side, 0), count - max(side, 0))
        for i in range(m if part.size else 0):
            first = lower + side * m - i
            rows[first : first + m, ..., i::m][..., within] = np.moveaxis(part[..., i, :], -1, 0)


def slabs(batch: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Cut a batch, in C order, into views of at most `most` systems."""
    axis = next(i for i in range(len(batch)) if math.prod(batch[i + 1 :]) <= most)
    step = most // math.prod(batch[axis + 1 :])
    for outer in np.ndindex(batch[:axis]):
        for start in range(0, batch[axis], step):
            yield *outer, slice(start, start + step)


def first_singular(x: Array, doubt: Array, tolerance: float) -> Breakdown | None:
    """Find the systems with a pivot that vanishes, and fill their solutions with NaN."""
    if not doubt.min() <= tolerance:
        return None
    sizes = np.abs(x).max(axis=2)
    spread = np.square(sizes / sizes.max(axis=1, keepdims=True)).mean(axis=1, keepdims=True)
    exact = (doubt == 0).any(axis=1, keepdims=True)
    vanished = doubt <= np.where(exact, 0, tolerance * np.nan_to_num(spread, nan=1))
    x[vanished.any(axis=1)] = np.nan
    return Breakdown(*np.argwhere(vanished)[0].tolist()) if vanished.any() else None


def has_grown(peak: Array, drive: Array) -> Array:
    """These are the largest moduli in solutions, and in their scaled right-hand sides."""
    return peak * (np.finfo(peak.dtype).eps * 2**GROWTH_BITS) > drive


def solve_rows(rows: Array, lower: int, b: Array) -> tuple[Array, Array, Array]:
    """Return x, the doubt in each pivot (see `_solve_joined`), and which systems have grown.

    This spoils its operands.
    """
    sizes = np.abs(rows)
    largest = sizes.max(axis=0)
    undefined = ~(np.isfinite(largest) & np.isfinite(b).all(axis=2)).all(axis=1)

    # Rows are scaled by powers of two, so that pivots can be compared across them.
    info, bits = np.finfo(b.dtype), largest.view(f"i{largest.itemsize}")
    bits &= -(1 << info.nmant)  # leaves the exponent
    scale = 0.5 / np.maximum(largest, info.tiny, out=largest)
    rows *= scale
    b *= scale[:, :, None]
    sizes *= scale
    column_size = sizes[lower]
    for d in range(1, len(rows) - lower):
        np.maximum(column_size[:, d:], sizes[lower + d, :, :-d], out=column_size[:, d:])
    for d in range(1, lower + 1):
        np.maximum(column_size[:, :-d], sizes[lower - d, :, d:], out=column_size[:, :-d])

    x, doubt = _solve_apart(rows, lower, b, column_size, undefined)
    doubt[undefined] = np.inf
    return x, doubt, has_grown(np.abs(x).max(axis=1), np.abs(b).max(axis=1)).any(axis=1)


def _solve_apart(
    rows: Array, lower: int, b: Array, sizes: Array, skipped: Array
) -> tuple[Array, Array]:
    """Solve so that no system's NaN or infinity reaches another across the zeros between them."""
    rows[:, skipped], b[skipped], sizes[skipped] = 0, 0, 1
    rows[lower, skipped] = 1
    x, doubt = _solve_joined(rows, lower, b, sizes)
    singular = (doubt == 0).any(axis=1)
    if len(b) > 1 and not np.isfinite(x).all():
        if singular.any():
            x, again = _solve_apart(rows, lower, b, sizes, singular)
            doubt[~singular] = again[~singular]
        else:  # a solution overflowed: halve the batch until it is alone
            for part in (slice(len(b) // 2), slice(len(b) // 2, None)):
                x[part], doubt[part] = _solve_apart(
                    rows[:, part], lower, b[part], sizes[part], skipped[part]
                )
    x[skipped | singular | ~np.isfinite(x).all(axis=(1, 2))] = np.nan
    return x, doubt


def _solve_joined(rows: Array, lower: int, b: Array, sizes: Array) -> tuple[Array, Array]:
    """x, and for each pivot: 0 if it vanishes, its relative size if it is a last one, or inf."""
    upper, size = len(rows) - 1 - lower, sizes.size
    rows = rows.reshape(len(rows), size)
    gbtrf, gbtrs = lapack.get_lapack_funcs(("gbtrf", "gbtrs"), (b,))
    band = np.zeros((lower + len(rows), size), b.dtype, order="F")
    for d, row in enumerate(rows, start=-lower):
        band[lower + upper - d] = np.roll(row, d)
    band, swaps, _ = gbtrf(band, lower, upper, overwrite_ab=1)
    pivots, last = band[lower + upper], ~band[lower + upper + 1 :].any(axis=0)
    x, _ = gbtrs(band, lower, upper, b.reshape(size, -1), swaps)
    pivots, sizes, eps = np.abs(pivots), sizes.ravel(), np.finfo(b.dtype).eps
    doubt = np.where(last, pivots / sizes, np.inf)
    doubt[(pivots <= eps * sizes) | (doubt <= 16 * eps)] = 0
    return x.reshape(b.shape), doubt.reshape(b.shape[:2])
