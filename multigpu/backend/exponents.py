"""Keeping arithmetic away from the ends of a dtype's range, by exact powers of two.

A shift is an exponent by which an operand is raised before the work, and which is undone after it.
It is the least that reaches the safe range, so ordinary operands are left alone, and a matrix whose
entries differ greatly in size keeps its small ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, DType

_LIFT = 2.0**60
"""It makes any subnormal number normal, with room to spare for a reciprocal."""


@cache
def safe_range(dtype: DType) -> tuple[float, float]:
    """Return the norms between which a growth or a decay by epsilon squared does no harm."""
    limits = np.finfo(dtype)
    return 2.0 ** (limits.minexp + 2 * limits.nmant), 2.0 ** (limits.maxexp - 2 * limits.nmant)


def is_safe(norms: Any, dtype: DType, beside: Any = 1.0) -> Any:
    """Say whether each norm is zero or in the safe range, and so is its quotient by `beside`."""
    low, high = safe_range(dtype)
    return (norms == 0) | ((norms >= low) & (norms >= low * beside) & (norms <= high))


def shifts_for(norms: Any, dtype: DType, beside: Any = 1.0) -> Array:
    """Return even shifts that make these norms safe, on the host. A norm may have overflowed."""
    low, high = safe_range(dtype)
    norms = np.asarray(norms, np.float64)
    exponents = np.where(np.isfinite(norms), np.frexp(norms)[1], np.finfo(dtype).maxexp + 32)
    least, most = np.frexp(low * np.maximum(beside, 1))[1] + 1, np.frexp(high)[1] - 2
    shifts = np.clip(exponents, least, most) - exponents
    return np.where(is_safe(norms, dtype, beside), 0, shifts + shifts % 2)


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
