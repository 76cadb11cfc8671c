"""Calling BLAS and LAPACK in place, on views of column-major matrices.

SciPy's Python wrappers copy any matrix that is not contiguous, and lack some routines, so these go
through the function pointers that it exports for Cython. ctypes releases the GIL, which keeps a
worker responsive.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from multigpu.backend.protocol import Array

_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    capsule = {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}[name]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)
    return signature(_capsule_pointer(capsule, _capsule_name(capsule)))


def call(name: str, like: Array, *arguments: object) -> None:
    """Call with Fortran's conventions: all by reference, each matrix with its leading dimension."""
    values: list[Array] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            values.append(argument)
            if argument.ndim == 2:
                values.append(np.array(_leading_dimension(argument)))
        else:
            # Little-endian 64-bit sizes read the same to a BLAS of either integer width.
            values.append(np.array(argument.encode() if isinstance(argument, str) else argument))
    _routine(_PREFIX[like.dtype.char] + name, len(values))(*(v.ctypes.data for v in values))


def _leading_dimension(a: Array) -> int:
    rows, columns = a.shape
    if rows > 1 and a.strides[0] != a.itemsize:
        raise ValueError(f"BLAS needs a column-major matrix, not strides {a.strides}")
    return max(a.strides[1] // a.itemsize if columns > 1 else 0, rows, 1)


def call_with_workspace(name: str, like: Array, *arguments: object) -> None:
    """For a LAPACK routine that ends in work, lwork and info."""
    wanted, info = np.empty(1, like.dtype), np.zeros(1, np.int64)
    call(name, like, *arguments, wanted, -1, info)
    work = np.empty(int(1.001 * wanted[0].real) + 1, like.dtype)  # float32 may round it down
    call(name, like, *arguments, work, len(work), info)
    if info[0]:
        raise RuntimeError(f"LAPACK refused an argument of {name}")
