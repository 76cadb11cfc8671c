"""Level-3 BLAS in place on views of column-major matrices.

SciPy's Python wrappers copy any matrix that is not contiguous, so these go through the function
pointers that it exports for Cython. ctypes releases the GIL, which keeps a worker responsive.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import cython_blas

from multigpu.backend.protocol import Array, Trans

_PREFIX = {"f": "s", "d": "d", "F": "c", "D": "z"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    capsule = cython_blas.__pyx_capi__[name]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)
    return signature(_capsule_pointer(capsule, _capsule_name(capsule)))


def _call(name: str, like: Array, *arguments: object) -> None:
    """Call with Fortran's conventions: all by reference, each matrix with its leading dimension."""
    values: list[Array] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            values += [argument, np.array(_leading_dimension(argument))]
        else:
            # Little-endian 64-bit sizes read the same to a BLAS of either integer width.
            values.append(np.array(argument.encode() if isinstance(argument, str) else argument))
    _routine(_PREFIX[like.dtype.char] + name, len(values))(*(v.ctypes.data for v in values))


def _leading_dimension(a: Array) -> int:
    rows, columns = a.shape
    if rows > 1 and a.strides[0] != a.itemsize:
        raise ValueError(f"BLAS needs a column-major matrix, not strides {a.strides}")
    return max(a.strides[1] // a.itemsize if columns > 1 else 0, rows, 1)


def gemm(a: Array, b: Array, *, out: Array, trans_a: Trans = "N", trans_b: Trans = "N") -> None:
    if out.size and a.size:
        one = out.dtype.type(1)
        depth = a.shape[trans_a == "N"]
        _call("gemm", out, trans_a, trans_b, *out.shape, depth, -one, a, b, one, out)


def herk(a: Array, *, out: Array) -> None:
    one = out.real.dtype.type(1)
    _call("herk" if out.dtype.kind == "c" else "syrk", out, "L", "N", *a.shape, -one, a, one, out)


def trsm(
    a: Array, b: Array, *, lower: bool, trans: Trans = "N", unit: bool = False, right: bool = False
) -> None:
    if b.size:
        options = "R" if right else "L", "L" if lower else "U", trans, "U" if unit else "N"
        _call("trsm", b, *options, *b.shape, b.dtype.type(1), a, b)
