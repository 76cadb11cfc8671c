"""Determinants from pivots, with no overflow or underflow on the way."""

from __future__ import annotations

from types import ModuleType

import numpy as np

from multigpu.backend.exponents import divided
from multigpu.backend.protocol import Array

_AT_ONCE = 512
"""The product of so many numbers from 1/2 to 1 cannot underflow."""


@np.errstate(all="ignore")
def from_pivots(
    xp: ModuleType, pivots: Array, odd: Array, excess: Array, *, logarithm: bool
) -> list[Array]:
    """Return the determinants, which may be infinite, or their signs and logarithms.

    Each row of `pivots` is a matrix's, whose swaps are `odd` or not, and their product is 2 to the
    power of `excess` too large.
    """
    wide = pivots.astype(np.result_type(pivots.dtype, np.float64))
    sizes = xp.abs(wide)
    sign = divided(xp, wide, xp.where(sizes == 0, 1, sizes)).prod(axis=1) * (1 - 2 * odd)
    if logarithm:
        log = xp.log(sizes).sum(axis=1) - excess * np.log(2)
        return [(sign + 0).astype(pivots.dtype), log.astype(np.finfo(pivots.dtype).dtype)]
    mantissas, exponents = xp.frexp(sizes)
    size, exponent = xp.ones(len(pivots)), exponents.astype(np.int64).sum(axis=1) - excess
    for start in range(0, pivots.shape[1], _AT_ONCE):
        size, more = xp.frexp(size * mantissas[:, start : start + _AT_ONCE].prod(axis=1))
        exponent += more
    return [(sign * xp.ldexp(size, exponent.astype(np.int32)) + 0).astype(pivots.dtype)]
