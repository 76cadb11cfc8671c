"""Making and copying column-major matrices."""

from __future__ import annotations

import cupy

from multigpu.backend.cuda import programs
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
