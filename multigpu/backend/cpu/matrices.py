"""Making and copying column-major matrices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Band, DType

_COLUMNS_AT_ONCE = 128


def empty(rows: int, columns: int, dtype: DType) -> Array:
    return np.empty((rows, columns), dtype, order="F")


def copy(a: Array, *, out: Array, band: Band = WHOLE, sums: Array = None) -> None:
    rows, columns = a.shape
    for start in range(0, columns, _COLUMNS_AT_ONCE):
        these = slice(start, min(start + _COLUMNS_AT_ONCE, columns))
        block = out[:, these]
        block[...] = a[:, these]
        if band.low > 1 - these.stop or band.high < rows - 1 - start:
            i, j = np.ogrid[:rows, these]
            block[(i < j + band.low) | (i > j + band.high)] = 0
        if sums is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                sums[these] += np.abs(block).sum(axis=0, dtype=np.float64)


def load(a: Array, dtype: DType, band: Band) -> tuple[Array, Callable[[], float]]:
    out, sums = empty(len(a), a.shape[1], dtype), np.zeros(a.shape[1])
    copy(a, out=out, band=band, sums=sums)
    return out, lambda: float(sums.max())
