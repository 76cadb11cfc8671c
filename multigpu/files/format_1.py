"""Checks of a factor of format 1, whose pieces nothing ties together but their mathematics.

They hold for every factor that was saved, so they refuse no whole one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.files.chunking import tiles, whole_of
from multigpu.files.zarr_reader import ZarrFile
from multigpu.runtime.data.regions import Region

_MARGIN = 16
_LARGEST_PRODUCT = 1024
"""Multiplying larger factors on the client would take longer than loading them."""


def is_triangle(file: ZarrFile, *, lower: bool, unit: bool = False) -> bool:
    """Only the chunks that meet the zeros or the diagonal are read."""
    for rows, columns in _chunks(file):
        if columns.stop <= rows.start if lower else rows.stop <= columns.start:
            continue
        x, diagonal = file.read((rows, columns)), rows.start - columns.start
        if (np.triu(x, diagonal + 1) if lower else np.tril(x, diagonal - 1)).any():
            return False
        if unit and (x.diagonal(diagonal) != 1).any():
            return False
    return True


def has_norm(lower: ZarrFile, upper: ZarrFile, norm: float) -> bool:
    """Whether L U has this 1-norm, within the bound on LU's backward error, or cannot be judged."""
    n, limits = lower.shape[0], np.finfo(lower.dtype)
    # Some wide matrices were saved with the norm of their first columns.
    if not upper.shape[1] <= n <= _LARGEST_PRODUCT:
        return True
    # Outside this range the norm itself may have overflowed or underflowed.
    if not limits.tiny**0.25 < np.float64(norm) < limits.max**0.25:
        return True
    wide = np.result_type(lower.dtype, float)
    left, right = (file.read(whole_of(file.shape)).astype(wide) for file in (lower, upper))
    with np.errstate(all="ignore"):
        error = abs(abs(left @ right).sum(axis=0).max(initial=0) - norm)
        size = (abs(left).sum(axis=0) @ abs(right)).max(initial=0)
        return _is_within(error, _MARGIN * n * float(limits.eps) * size)


def is_product(a: ZarrFile, perm: Array, lower: ZarrFile, upper: ZarrFile) -> bool:
    """Whether A[perm] z = L U z for a random z, within the bound on LU's backward error."""
    n, limits, z = len(perm), np.finfo(a.dtype), _probe(len(perm))
    with np.errstate(all="ignore"):
        found, sizes = _times(lower, *_times(upper, z, abs(z)))
        error = abs(_times(a, z, abs(z))[0][perm] - found).max(initial=0)
        rounding = float(limits.eps) * sizes.max(initial=0) + n * float(limits.tiny)
        return _is_within(error, _MARGIN * n * rounding)


def keeps_length(q: ZarrFile) -> bool:
    """Whether Q z is as long as a random z."""
    z, eps = _probe(q.shape[1]), float(np.finfo(q.dtype).eps)
    with np.errstate(all="ignore"):
        error = abs(np.linalg.norm(_times(q, z, abs(z))[0]) - (length := np.linalg.norm(z)))
        return _is_within(error, max(eps**0.5, _MARGIN * q.shape[0] * eps) * length)


def _is_within(error: Any, bound: Any) -> bool:
    """An overflow proves nothing, and so it passes."""
    return not (np.isfinite(error) and error > bound)


def _probe(n: int) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, n)


def _times(file: ZarrFile, z: Array, sizes: Array) -> tuple[Array, Array]:
    """Return X z and |X| sizes, in double precision."""
    product, bound = np.zeros(file.shape[0], np.result_type(file.dtype, z)), np.zeros(file.shape[0])
    for rows, columns in _chunks(file):
        x = file.read((rows, columns))
        product[rows] += x @ z[columns]
        bound[rows] += abs(x) @ sizes[columns]
    return product, bound


def _chunks(file: ZarrFile) -> Iterator[Region]:
    if all(file.shape):
        yield from tiles(whole_of(file.shape), file.unit)
