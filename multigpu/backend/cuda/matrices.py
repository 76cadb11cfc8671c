"""Making and copying column-major matrices."""

from __future__ import annotations

from collections.abc import Callable

import cupy
import numpy as np

from multigpu.backend.cuda import programs, staging
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import WHOLE, Array, Band, DType

_ALIGNMENT = 16
"""Columns start on a multiple of this many entries, which cuBLAS's fastest kernels need."""


def empty(rows: int, columns: int, dtype: DType) -> Array:
    if rows % _ALIGNMENT == 0 or rows < 16 * _ALIGNMENT:
        return cupy.empty((rows, columns), dtype, order="F")
    return cupy.empty((rows + -rows % _ALIGNMENT, columns), dtype, order="F")[:rows]


def leading_dimension(a: Array) -> int:
    rows, columns = a.shape
    if rows > 1 and a.strides[0] != a.itemsize:
        raise ValueError(f"cuBLAS needs a column-major matrix, not strides {a.strides}")
    return max(a.strides[1] // a.itemsize if columns > 1 else 0, rows, 1)


def copy(a: Array, *, out: Array, band: Band = WHOLE, sums: Array = None) -> None:
    """`sums` may be an address."""
    rows, columns = a.shape
    if not (rows and columns):
        return
    if a.dtype != out.dtype:
        a = a.astype(out.dtype)
    size = a.itemsize
    blocks = -(-rows // 128) * -(-columns // 32)
    source = a, a.strides[0] // size, a.strides[1] // size
    arguments = (*source, out, leading_dimension(out), rows, columns, *band, sums)
    kernel(programs.matrices(a.dtype), "copy_band")((blocks,), (32, 8), arguments)


def load(a: Array, dtype: DType, band: Band) -> tuple[Array, Callable[[], float]]:
    columns = a.shape[1]
    out, sums = empty(len(a), columns, dtype), cupy.cuda.alloc(8 * columns)
    sums.memset_async(0, 8 * columns, cupy.cuda.get_current_stream())
    copy(a, out=out, band=band, sums=sums.ptr)
    on_host = staging.start_reading(sums.ptr, 8 * columns).view(np.float64)

    def norm() -> float:
        cupy.cuda.get_current_stream().synchronize()
        return float(on_host.max())

    return out, norm
