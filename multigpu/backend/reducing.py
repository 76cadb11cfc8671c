"""Reductions and bookkeeping for which CuPy has little or nothing to compile.

CuPy compiles for seconds at the first `any`, `all`, `argmax` along an axis, or sum that changes
the dtype, if the reduced axes are contiguous. `unravel_index` and `bincount` call `any` too. Its
other sums, `max`, `min` and whole-array `argmax` are prebuilt for contiguous numbers, but not for
booleans, so masks are viewed as bytes. Any other operation takes a tenth of a second for each
combination of dtypes and layouts, which a tiny array saves on the host.
"""

from __future__ import annotations

import cmath
from collections.abc import Sequence

import numpy as np

from multigpu.backend.protocol import Array

TINY = 2**15
"""The host fetches and works through this many entries in a fraction of a millisecond."""
_LONG_ROW = 128
"""The prebuilt reductions may give each row a thread block, which a shorter one would waste."""


def _on_gpu(x: Array) -> bool:
    return hasattr(x, "get")


def is_tiny(entries: int) -> bool:
    return entries <= TINY


def nearby(*arrays: Array) -> tuple[Array, ...]:
    """Return the arrays on the host if together they are tiny, and otherwise as they are."""
    if not is_tiny(sum(x.size for x in arrays)):
        return arrays
    return tuple(x.get() if _on_gpu(x) else x for x in arrays)


def any_true(mask: Array) -> bool:
    (mask,) = nearby(mask)
    return bool(mask.view(np.int8).max() if _on_gpu(mask) else mask.any())


def all_true(mask: Array) -> bool:
    (mask,) = nearby(mask)
    return bool(mask.view(np.int8).min() if _on_gpu(mask) else mask.all())


def first_true(mask: Array) -> int | None:
    """Return the flat index, in C order, of the first true entry, or None if there is none."""
    (mask,) = nearby(mask)
    if not any_true(mask):
        return None
    return int((mask.view(np.int8) if _on_gpu(mask) else mask).argmax())


def all_finite(x: Array) -> bool:
    if _on_gpu(x) and x.size:
        x = x.transpose(sorted(range(x.ndim), key=lambda axis: -x.strides[axis]))
        # A finite sum proves the entries finite. Any other sum may have merely overflowed.
        if x.flags.c_contiguous and cmath.isfinite(x.sum().item()):
            return True
    return all_true(np.isfinite(x))


def along(reduction: str, x: Array, axis: int) -> Array:
    """Call the array method named `reduction` along one axis. "any" and "all" take only masks."""
    if reduction in ("any", "all") and x.shape[axis] >= _LONG_ROW:
        rows = np.moveaxis(x.view(np.int8), axis, -1)
        return (rows.max(axis=-1) if reduction == "any" else rows.min(axis=-1)) != 0
    # CuPy uses its plain kernel for an axis that is neither the first nor the last.
    return getattr(x[None, ..., None], reduction)(axis=axis % x.ndim + 1)[0, ..., 0]


def unravel(flat: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    """Do as `numpy.unravel_index` does, for indices that are known to be in range."""
    places = []
    for length in reversed(shape[1:]):
        places.append(flat % length)
        flat = flat // length
    return flat, *reversed(places)
