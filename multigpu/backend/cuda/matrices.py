"""Making and copying column-major matrices."""

from __future__ import annotations

import struct
from typing import Any

import cupy
import numpy as np

from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import WHOLE, Array, Band, DType, is_column_major

_ALIGNMENT = 16
"""Columns start on a multiple of this many entries, which cuBLAS's fastest kernels need."""
_pack, _SOURCE = struct.Struct("Q6q").pack, np.dtype("V56")


def empty(rows: int, columns: int, dtype: DType) -> Array:
    if rows % _ALIGNMENT == 0 or rows < 16 * _ALIGNMENT:
        return cupy.empty((rows, columns), dtype, order="F")
    return cupy.empty((rows + -rows % _ALIGNMENT, columns), dtype, order="F")[:rows]


def packed(rows: int, columns: int, dtype: DType) -> Array:
    return cupy.empty((rows, columns), dtype, order="F")


def zero(a: Array) -> None:
    a.T.fill(0)  # CuPy's threads run along the last axis.


def leading_dimension(a: Array) -> int:
    rows, columns = a.shape
    if rows > 1 and a.strides[0] != a.itemsize:
        raise ValueError(f"cuBLAS needs a column-major matrix, not strides {a.strides}")
    return max(a.strides[1] // a.itemsize if columns > 1 else 0, rows, 1)


def _over(name: str, a: Array, dtype: DType, band: Band, *arguments: object) -> None:
    """Launch a kernel whose first argument is `a` as a `Source`."""
    rows, columns = a.shape
    if a.dtype != dtype:  # CuPy's threads run along the last axis
        a = a.T.astype(dtype).T if is_column_major(a) else a.astype(dtype)
    strides = (stride // a.itemsize for stride in a.strides)
    source = np.frombuffer(_pack(a.data.ptr, *strides, rows, columns, *band), _SOURCE)
    blocks = -(-rows // 128) * -(-columns // 32)
    kernel(programs.matrices(dtype), name)((blocks,), (32, 8), (source, *arguments))


def copy(a: Array, *, out: Array, band: Band = WHOLE, sums: Array = None) -> None:
    if a.size:
        _over("copy_band", a, out.dtype, band, out, leading_dimension(out), sums)


def add(a: Array, *, out: Array, scale: Any, band: Band, conjugate: bool) -> None:
    if a.size:
        scales = (np.float64(1), cupy.asarray(scale)) if np.ndim(scale) else (np.float64(scale), 0)
        _over("add_band", a, out.dtype, band, out, leading_dimension(out), *scales, int(conjugate))


def rotate_rows(a: Array, partners: Array, angles: Array) -> None:
    if a.size:
        tables = map(cupy.asarray, (partners.astype(np.int64), np.cos(angles), np.sin(angles)))
        blocks = -(-len(a) // 256) * -(-a.shape[1] // 8)
        rotate = kernel(programs.matrices(a.dtype), "rotate_rows")
        rotate((blocks,), (256,), (a, leading_dimension(a), *a.shape, *tables))


def sizes(a: Array) -> Array:
    out = cupy.zeros((3, a.shape[1]))
    if a.size:
        _over("column_sizes", a, a.dtype if a.dtype.char in "fdFD" else out.dtype, WHOLE, out)
    return out.get()


def take_rows(a: Array, rows: Array, *, out: Array) -> None:
    _move_rows("take_rows", a, rows, out)


def put_rows(a: Array, rows: Array, *, out: Array) -> None:
    _move_rows("put_rows", out, rows, a)


def _move_rows(name: str, matrix: Array, rows: Array, dense: Array) -> None:
    if dense.size:
        blocks = -(-len(rows) // 32) * -(-matrix.shape[1] // 32)
        arguments = matrix, leading_dimension(matrix), rows, dense, *dense.shape
        kernel(programs.matrices(matrix.dtype), name)((blocks,), (32, 8), arguments)
