"""Copying and checking the entries of one matrix, on any backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType
from multigpu.backend.select import to_host

IN_RANGE = 16
"""Matrices whose largest entry is within 2 to this power of 1 are left unscaled."""


def copied(backend: Backend, a: Array, dtype: DType | None = None, band: Band = WHOLE) -> Array:
    """Return a column-major copy of `band`, with zeros elsewhere."""
    out = backend.empty(len(a), a.shape[1], dtype or a.dtype)
    backend.copy(a, out=out, band=band)
    return out


def conjugated(backend: Backend, a: Array) -> Array:
    """Return a column-major copy of the conjugate."""
    out = copied(backend, a)
    conjugate_in_place(backend, out)
    return out


def conjugate_in_place(backend: Backend, a: Array) -> None:
    if a.dtype.kind == "c":
        rows = a.T  # CuPy's threads run along the last axis.
        backend.xp.conjugate(rows, out=rows)


def drop_imaginary_diagonal(backend: Backend, a: Array) -> None:
    """Make the diagonal of a square matrix, or of each one of a stack, real."""
    if a.dtype.kind == "c":
        index = backend.xp.arange(a.shape[-1])
        a[..., index, index] = a[..., index, index].real


def first_not_finite(a: Array, sums: Array, band: Band = WHOLE) -> tuple[int, int, Any] | None:
    """Return the column, row and value of the first NaN or infinity in `band`.

    `sums` holds the columns' 1-norms on the host, so that only suspect columns are searched.
    """
    for j in np.flatnonzero(~np.isfinite(sums)).tolist():  # Finite entries can overflow a sum.
        values = to_host(a[:, j])
        for i in np.flatnonzero(~np.isfinite(values)).tolist():
            if band.low <= i - j <= band.high:
                return j, i, values[i]
    return None


def scales_for(largest: Array, dtype: DType, within: int = IN_RANGE) -> Array:
    """Return powers of two that bring these sizes near 1, where squares and float32 are safe."""
    limits = np.finfo(dtype)
    exponent = np.frexp(np.minimum(largest, limits.max))[1]
    exponent = np.clip(exponent * (abs(exponent) > within), limits.minexp + 2, -limits.minexp - 2)
    return np.ldexp(1.0, -exponent)
