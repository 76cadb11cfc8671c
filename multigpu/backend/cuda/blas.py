"""Level-3 cuBLAS, in place on views of column-major matrices, with 64-bit sizes."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from nvmath.bindings import cublas

from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array, DType, Trans

PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}
_OPERATION = {"N": cublas.Operation.N, "T": cublas.Operation.T, "C": cublas.Operation.C}
LOWER, UPPER = cublas.FillMode.LOWER, cublas.FillMode.UPPER
_MOST_VECTORS = 2
"""So few right-hand sides take one launch each, where trsm takes one for every 16 rows."""


def routine(name: str, dtype: DType) -> Any:
    return getattr(cublas, f"{PREFIX[dtype.char]}{name}_64")


@cache
def constant(value: int, dtype: DType) -> tuple[int, Array]:
    """A scalar's address on the host, and the array that keeps it valid."""
    array = np.array(value, dtype)
    return array.ctypes.data, array


def _matrix(a: Array) -> tuple[int, int]:
    return a.data.ptr, leading_dimension(a)


def gemm(
    handle: int, alpha: int, a: Array, b: Array, beta: int, out: Array, ops: tuple[Trans, Trans]
) -> None:
    """out = alpha op(a) op(b) + beta out"""
    if out.size and a.size:
        left, right = constant(alpha, out.dtype)[0], constant(beta, out.dtype)[0]
        shape = _OPERATION[ops[0]], _OPERATION[ops[1]], *out.shape, a.shape[ops[0] == "N"]
        gemm = routine("gemm", out.dtype)
        gemm(handle, *shape, left, *_matrix(a), *_matrix(b), right, *_matrix(out))
    elif out.size and not beta:
        out[...] = 0


def herk(handle: int, alpha: int, a: Array, beta: int, out: Array) -> None:
    left, right = (constant(x, np.finfo(out.dtype).dtype)[0] for x in (alpha, beta))
    herk = routine("herk" if out.dtype.kind == "c" else "syrk", out.dtype)
    herk(handle, LOWER, _OPERATION["N"], *a.shape, left, *_matrix(a), right, *_matrix(out))


def trsm_options(lower: bool, trans: Trans, unit: bool, right: bool) -> tuple[int, ...]:
    return (
        cublas.SideMode.RIGHT if right else cublas.SideMode.LEFT,
        LOWER if lower else UPPER,
        _OPERATION[trans],
        cublas.DiagType.UNIT if unit else cublas.DiagType.NON_UNIT,
    )


def trsm(
    handle: int, a: Array, b: Array, lower: bool, trans: Trans, unit: bool, right: bool
) -> None:
    if not b.size:
        return
    options = trsm_options(lower, trans, unit, right)
    if right or b.shape[1] > _MOST_VECTORS:
        one = constant(1, b.dtype)[0]
        routine("trsm", b.dtype)(handle, *options, *b.shape, one, *_matrix(a), *_matrix(b))
        return
    start, step = _matrix(b)
    for j in range(b.shape[1]):
        column = start + j * step * b.itemsize
        routine("trsv", b.dtype)(handle, *options[1:], len(b), *_matrix(a), column, 1)


class Blocks(NamedTuple):
    """A row-major block of each matrix of a stack. The strides count entries."""

    address: int
    row_stride: int
    matrix_stride: int


def gemm_stack(
    handle: int,
    dtype: DType,
    sizes: tuple[int, int, int, int],
    alpha: int,
    a: Blocks,
    b: Blocks,
    out: Blocks,
    beta: int,
    *,
    adjoint: bool = False,
) -> None:
    """out = alpha a b + beta out, or with a^H, for `sizes` (count, m, k, n)."""
    count, m, k, n = sizes  # cuBLAS sees the transposes, and so takes b first.
    left, right = constant(alpha, dtype)[0], constant(beta, dtype)[0]
    shape = _OPERATION["N"], _OPERATION["C" if adjoint else "N"], n, m, k
    routine("gemm_strided_batched", dtype)(handle, *shape, left, *b, *a, right, *out, count)


def product(handle: int, x: Array, y: Array, out: Array, *, add: bool = False) -> None:
    """out = x @ y, or += with `add`, for C-contiguous square stacks."""
    count, n, _ = x.shape
    left, right, result = (Blocks(stack.data.ptr, n, n * n) for stack in (x, y, out))
    gemm_stack(handle, x.dtype, (count, n, n, n), 1, left, right, result, int(add))
