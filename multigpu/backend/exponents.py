"""Keeping arithmetic away from the ends of a dtype's range, by exact powers of two.

A shift is an exponent by which an operand is raised before the work, and which is undone after it.
It is the least that reaches the safe range, so ordinary operands are left alone, and it is always
exact, so an operand whose entries differ greatly in size keeps its small ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.backend.reducing import along

_LIFT = 2.0**60
"""It makes any subnormal number normal, with room to spare for a reciprocal."""
_MATRIX_HEADROOM = 16
"""A factorization's entries may grow by 2 to this power, and those of a solve by 1 / epsilon^2."""


@cache
def _safe_exponents(dtype: DType, sides: bool) -> tuple[int, int]:
    limits = np.finfo(dtype)
    margin = 2 * int(limits.nmant)
    return limits.minexp + margin, limits.maxexp - (margin if sides else _MATRIX_HEADROOM)


def is_safe(norms: Any, dtype: DType, *, sides: bool = False) -> Any:
    """Say whether each norm, of a matrix or a right-hand side, is zero or in the safe range."""
    low, high = _safe_exponents(dtype, sides)
    return (norms == 0) | ((norms >= 2.0**low) & (norms <= 2.0**high))


def smallest_in_columns(xp: ModuleType, a: Array) -> Array:
    """Return the least modulus that is not zero in each column, or infinity."""
    with np.errstate(over="ignore"):
        return along("min", xp.where(a == 0, np.inf, abs(a)), -2)


def shifts_for(norms: Any, smallest: Any, dtype: DType, *, sides: bool = False) -> Array:
    """Return even shifts toward the safe range, which leave the `smallest` entries normal.

    All are on the host, and a norm may have overflowed.
    """
    (low, high), limits = _safe_exponents(dtype, sides), np.finfo(dtype)
    norms = np.asarray(norms, np.float64)
    exponents = np.where(np.isfinite(norms), np.frexp(norms)[1], limits.maxexp + 16)
    room = np.frexp(np.minimum(smallest, limits.max))[1] - limits.minexp - 1
    shifts = np.maximum(np.clip(exponents, low + 1, high - 2) - exponents, -np.maximum(room, 0))
    return np.where(is_safe(norms, dtype, sides=sides), 0, shifts + shifts % 2)


def _are_any(shifts: Any) -> bool:
    """Iterations ask this at every step, where `numpy.any` would be felt."""
    return bool(shifts.any() if isinstance(shifts, np.ndarray) else shifts)


def shift_in_place(xp: ModuleType, x: Array, shifts: Any) -> None:
    """Multiply by 2 to the power of `shifts`, which are on the host and broadcast against `x`."""
    while _are_any(shifts):
        limits = np.finfo(x.dtype)
        step = np.clip(shifts, limits.minexp, -limits.minexp)
        with np.errstate(all="ignore"):
            x *= xp.asarray(np.ldexp(limits.dtype.type(1), step))
        shifts = shifts - step


def shifted(xp: ModuleType, x: Array, shifts: Any) -> Array:
    """As `shift_in_place`, on a copy if there is anything to do."""
    if _are_any(shifts):
        shift_in_place(xp, x := x.copy(), shifts)
    return x


def are_tiny(x: Array) -> Array:
    """Say which entries are not zero, and too small to have a reciprocal."""
    sizes = abs(x)
    return (sizes > 0) & (sizes < 4 * np.finfo(x.dtype).tiny)


def divided(xp: ModuleType, x: Array, y: Array) -> Array:
    """x / y. NumPy divides complex numbers by way of a reciprocal, which may be out of range."""
    if y.dtype.kind != "c" and x.dtype.kind != "c":
        return x / y
    real = np.finfo(y.dtype).dtype.type
    scale = xp.where(are_tiny(y), real(_LIFT), xp.where(abs(y) > _LIFT, real(0.25), real(1)))
    return (x * scale) / (y * scale)


def lifted_trsm(
    xp: ModuleType, trsm: Callable[[Array, Array], None], a: Array, b: Array, transposed: bool
) -> None:
    """Call ``trsm(a, b)`` for triangles with tiny pivots, which BLAS would turn into infinity."""
    real = np.finfo(a.dtype).dtype.type
    lifts = xp.where(are_tiny(a.diagonal(0, -2, -1)), real(_LIFT), real(1))[..., None]
    with np.errstate(all="ignore"):
        lifted = a.swapaxes(-2, -1).copy()
        lifted *= lifts
        b *= lifts if transposed else 1
        trsm(lifted.swapaxes(-2, -1), b)
        b *= 1 if transposed else lifts
