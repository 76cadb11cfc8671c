"""Level-3 cuBLAS, in place on views of column-major matrices, with 64-bit sizes."""

from __future__ import annotations

from functools import cache
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas

from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array, DType, Trans

_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}
_OPERATION = {"N": cublas.Operation.N, "T": cublas.Operation.T, "C": cublas.Operation.C}
LOWER, UPPER = cublas.FillMode.LOWER, cublas.FillMode.UPPER


def _routine(name: str, dtype: DType) -> Any:
    return getattr(cublas, f"{_PREFIX[dtype.char]}{name}_64")


@cache
def _constant(value: int, dtype: DType) -> tuple[int, Array]:
    """A scalar's address on the host, and the array that keeps it valid."""
    array = np.array(value, dtype)
    return array.ctypes.data, array


def _matrix(a: Array) -> tuple[int, int]:
    return a.data.ptr, leading_dimension(a)


def gemm(handle: int, a: Array, b: Array, out: Array, trans_a: Trans, trans_b: Trans) -> None:
    if out.size and a.size:
        minus, one = _constant(-1, out.dtype)[0], _constant(1, out.dtype)[0]
        shape = _OPERATION[trans_a], _OPERATION[trans_b], *out.shape, a.shape[trans_a == "N"]
        gemm = _routine("gemm", out.dtype)
        gemm(handle, *shape, minus, *_matrix(a), *_matrix(b), one, *_matrix(out))


def herk(handle: int, a: Array, out: Array) -> None:
    real = np.finfo(out.dtype).dtype
    minus, one = _constant(-1, real)[0], _constant(1, real)[0]
    herk = _routine("herk" if out.dtype.kind == "c" else "syrk", out.dtype)
    herk(handle, LOWER, _OPERATION["N"], *a.shape, minus, *_matrix(a), one, *_matrix(out))


def trsm(
    handle: int, a: Array, b: Array, lower: bool, trans: Trans, unit: bool, right: bool
) -> None:
    if b.size:
        options = (
            cublas.SideMode.RIGHT if right else cublas.SideMode.LEFT,
            LOWER if lower else UPPER,
            _OPERATION[trans],
            cublas.DiagType.UNIT if unit else cublas.DiagType.NON_UNIT,
        )
        one = _constant(1, b.dtype)[0]
        _routine("trsm", b.dtype)(handle, *options, *b.shape, one, *_matrix(a), *_matrix(b))


def product(handle: int, x: Array, y: Array) -> Array:
    """x @ y for C-contiguous stacks of square matrices, which cuBLAS sees as y^T x^T."""
    out = cupy.empty_like(x)
    count, n, _ = x.shape
    one, zero = _constant(1, x.dtype)[0], _constant(0, x.dtype)[0]
    left, right, result = ((stack.data.ptr, n, n * n) for stack in (y, x, out))
    plain = _OPERATION["N"]
    gemm = _routine("gemm_strided_batched", x.dtype)
    gemm(handle, plain, plain, n, n, n, one, *left, *right, zero, *result, count)
    return out
