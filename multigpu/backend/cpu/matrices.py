"""Making and copying column-major matrices."""

from __future__ import annotations

from typing import Any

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


def zero(a: Array) -> None:
    a[...] = 0


def take_rows(a: Array, rows: Array, *, out: Array) -> None:
    out[...] = a[rows]


def put_rows(a: Array, rows: Array, *, out: Array) -> None:
    out[rows] = a


def add(a: Array, *, out: Array, scale: Any, band: Band, conjugate: bool) -> None:
    for start in range(0, a.shape[1], _COLUMNS_AT_ONCE):
        these = slice(start, start + _COLUMNS_AT_ONCE)
        block = empty(len(a), a[:, these].shape[1], out.dtype)
        with np.errstate(all="ignore"):
            copy(a[:, these], out=block, band=band.seen_from(0, start))
            factor = scale[these] if np.ndim(scale) else np.float64(scale)
            out[:, these] += (block.conj() if conjugate else block) * factor


def rotate_rows(a: Array, partners: Array, angles: Array) -> None:
    cosine, sine = np.cos(angles)[:, None], np.sin(angles)[:, None]
    for start in range(0, a.shape[1], _COLUMNS_AT_ONCE):
        block = a[:, start : start + _COLUMNS_AT_ONCE]
        block[...] = cosine * block + sine * block[partners]


def sizes(a: Array) -> Array:
    out = np.empty((3, a.shape[1]))
    for start in range(0, a.shape[1], _COLUMNS_AT_ONCE):
        these = slice(start, start + _COLUMNS_AT_ONCE)
        with np.errstate(all="ignore"):
            x = np.abs(a[:, these].astype(np.result_type(a.dtype, np.float64)))
            out[:, these] = x.sum(axis=0), (x * x).sum(axis=0), x.max(axis=0, initial=0)
    out[2, np.isnan(out[2])] = np.inf
    return out
