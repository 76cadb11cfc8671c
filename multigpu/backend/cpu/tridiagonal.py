"""Tridiagonal systems by scaled partial pivoting, as compiled loops.

Each row's division waits for the one before, so the inner loops run across the systems, which lie
along the last axis of every array. The compiler turns those loops into vector instructions.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.extending import overload, register_jitable

from multigpu.backend.cpu.compiler import compiled
from multigpu.backend.protocol import Array

_EXPONENT = 0x7FF << 52


@register_jitable
def _size(z: Any) -> Any:
    """Return the larger part of `z`, which unlike its modulus cannot overflow."""
    return max(abs(z.real), abs(z.imag))


def _quotient(x: Any, y: Any) -> Any:
    """Divide without a reciprocal or a square of `y`, either of which could leave the range."""
    size = _size(y)
    a, b, c, d = x.real / size, x.imag / size, y.real / size, y.imag / size
    norm = c * c + d * d
    c, d = c / norm, d / norm
    return complex(a * c + b * d, b * c - a * d)


@overload(_quotient, jit_options={"error_model": "numpy"}, strict=False)
def _quotient_for(x: Any, y: Any) -> Any:
    return _quotient if isinstance(y, numba.types.Complex) else lambda x, y: x / y


@register_jitable(error_model="numpy")
def _scale_for(largest: Any) -> float:
    """Return the power of two that brings a normal number between 1/2 and 1."""
    return 0.5 / np.int64(np.float64(largest).view(np.int64) & _EXPONENT).view(np.float64)


@compiled
def solve(dl: Array, d: Array, du: Array, b: Array, doubt: Array, sizes: Array) -> None:
    """Leave the solutions in b[1:], and in doubt[1:] what `banded._solve_joined` calls so.

    The two rows of `sizes` are raised to the largest of each solution, and of its scaled b.

    The arrays are (n + 1, systems). The operands end in a row of zeros, and have zeros for the
    entries that point outside. A system that holds NaN or infinity has no doubt. It gives NaN, as
    does one whose solution overflows.
    """
    (rows, count), real = doubt.shape, doubt.dtype.type
    info, zero = np.finfo(doubt.dtype), real(0)
    # These stay zero until they are given a NaN or an infinity.
    undefined, spoiled = np.zeros(count, doubt.dtype), np.zeros(count, doubt.dtype)
    # The row that is being reduced, at first one of the identity, and the sizes of its columns.
    head, tail, side = np.ones(count, b.dtype), np.zeros(count, b.dtype), np.zeros(count, b.dtype)
    column, next_column = np.zeros(count, doubt.dtype), np.zeros(count, doubt.dtype)
    peak, drive = sizes[0], sizes[1]

    # Row i - 1 of U takes the place of row i, since a loop over two rows would not be vectorized.
    for i in range(rows):
        for s in range(count):
            given = dl[i, s], d[i, s], du[i, s], b[i, s]
            nothing = given[0] * zero + given[1] * zero + given[2] * zero + given[3] * zero
            undefined[s] += nothing.real + nothing.imag

            # Rows are scaled by powers of two, so that pivots can be compared across them.
            largest = max(_size(given[0]), _size(given[1]), _size(given[2]), info.tiny)
            scale = real(_scale_for(largest))
            upper = head[s], tail[s], b.dtype.type(0), side[s]
            lower = given[0] * scale, given[1] * scale, given[2] * scale, given[3] * scale
            size, drive[s] = max(column[s], _size(lower[0])), max(drive[s], _size(lower[3]))
            column[s], next_column[s] = max(next_column[s], _size(lower[1])), _size(lower[2])

            if _size(lower[0]) > _size(upper[0]):
                upper, lower = lower, upper
            factor = _quotient(lower[0], upper[0])
            d[i, s], du[i, s], dl[i, s], b[i, s] = upper
            head[s] = lower[1] - factor * upper[1]
            tail[s] = lower[2] - factor * upper[2]
            side[s] = lower[3] - factor * upper[3]

            pivot, last = _size(upper[0]), _size(factor) == 0
            relative = pivot / size
            vanishes = (pivot == 0) | (relative <= (real(16) if last else real(1)) * info.eps)
            doubt[i, s] = zero if vanishes else relative if last else real(np.inf)

    following, beyond = np.zeros(count, b.dtype), np.zeros(count, b.dtype)
    for i in range(rows - 1, 0, -1):
        for s in range(count):
            x = _quotient(b[i, s] - du[i, s] * following[s] - dl[i, s] * beyond[s], d[i, s])
            b[i, s], following[s], beyond[s] = x, x, following[s]
            spoiled[s] += x.real * zero + x.imag * zero
            peak[s] = max(peak[s], _size(x))

    for s in range(count):
        if undefined[s] + spoiled[s] != 0:
            for i in range(rows):
                b[i, s], doubt[i, s] = np.nan, doubt[i, s] if undefined[s] == 0 else np.inf
