"""Eigenpairs of general matrices: small ones by a kernel of our own, and the rest by cuSOLVER."""

from __future__ import annotations

from collections.abc import Callable

import cupy
import numpy as np

from multigpu.backend.cuda import lapack, programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import Array
from multigpu.errors import not_converged

_BY_KERNEL_UP_TO = 32


def eig(handle: Callable[[], int], a: Array, vectors: bool) -> tuple[Array, Array]:
    (count, n, _), dtype = a.shape, np.result_type(a.dtype, np.complex64)
    by_kernel, left = count > 1 and n <= _BY_KERNEL_UP_TO, list(range(count))
    values = cupy.empty((count, n), dtype)
    v: Array = cupy.empty(a.shape, dtype).swapaxes(1, 2) if vectors or by_kernel else None
    if by_kernel:
        program, doubtful = programs.small_eig(a.dtype, n), cupy.zeros(count, np.uint8)
        blocks = -(-count * program.macro("MOST") // 32)
        kernel(program, "small_eig")((blocks,), (32,), (a, count, n, values, v, doubtful))
        left = np.flatnonzero(doubtful.get()).tolist()
    for i in left:
        _geev(handle(), a[i], values[i], v[i] if vectors else None)
    return values, v if vectors else None


def _geev(handle: int, a: Array, values: Array, v: Array) -> None:
    n, kind, of_values = len(a), lapack.DATA_TYPE[a.dtype.char], lapack.DATA_TYPE[values.dtype.char]
    packed = v if v is None or v.dtype == a.dtype else cupy.empty(a.shape, a.dtype, "F")
    right = kind, 0 if packed is None else packed.data.ptr, n
    problem = n, kind, a.data.ptr, n, of_values, values.data.ptr, kind, 0, n, *right, kind
    if lapack.run("xgeev", handle, 0, int(v is not None), *problem) is not None:
        raise not_converged("cuSOLVER's eigensolver")
    if v is not None and packed is not v:
        # A conjugate pair is stored as the real and the imaginary part of its first vector.
        signs, index = np.sign(values.get().imag), np.arange(n)
        v.T.real = packed.T[index - (signs < 0)]
        v.T.imag = packed.T[index + (signs > 0)] * cupy.asarray(signs[:, None])
