"""cuSPARSE's descriptions of arrays, each destroyed with its Python object."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
from nvmath.bindings import cusparse

from multigpu.backend.cuda.blas import PREFIX, constant
from multigpu.backend.protocol import Array, DType
from multigpu.backend.sparse_protocol import Csr

Handle = Callable[[], int]
"""Gives the cuSPARSE handle of the current stream."""

TYPE = {"f": 0, "d": 1, "F": 4, "D": 5}
PLAIN, TRANSPOSED = cusparse.Operation.NON_TRANSPOSE, cusparse.Operation.TRANSPOSE
DEFAULT = 0
"""Each routine's default algorithm."""
ZERO_BASED = cusparse.IndexBase.ZERO
_ALIGNMENT = 16
"""Before CUDA 13.1, some routines need their arrays to start on a multiple of this many bytes."""


class Descriptor:
    def __init__(self, address: int, destroy: Callable[[int], None], keeps: Any = None) -> None:
        self.address, self._destroy, self.keeps = address, destroy, keeps

    def __del__(self) -> None:
        self._destroy(self.address)


def is_aligned(x: Array) -> bool:
    return x.flags.c_contiguous and x.data.ptr % _ALIGNMENT == 0


def aligned(x: Array) -> Array:
    """Return `x`, or a copy of it if it is a slice that cuSPARSE might misread."""
    return x if is_aligned(x) else x.copy(order="C")


def with_aligned_arrays(a: Csr) -> Csr:
    return Csr(aligned(a.indptr), aligned(a.indices), aligned(a.data), a.width)


def sparse(a: Csr) -> Descriptor:
    index = cusparse.IndexType.INDEX_32I
    arrays = (x.data.ptr for x in a[:3])
    sizes, kind = (a.height, a.width, len(a.data)), TYPE[a.dtype.char]
    address = cusparse.create_csr(*sizes, *arrays, index, index, ZERO_BASED, kind)
    return Descriptor(address, cusparse.destroy_sp_mat, a)


def dense(x: Array) -> Descriptor:
    """Of a C-contiguous vector or matrix."""
    kind = TYPE[x.dtype.char]
    if x.ndim == 1:
        return Descriptor(cusparse.create_dn_vec(len(x), x.data.ptr, kind), cusparse.destroy_dn_vec)
    address = cusparse.create_dn_mat(*x.shape, x.shape[1], x.data.ptr, kind, cusparse.Order.ROW)
    return Descriptor(address, cusparse.destroy_dn_mat)


def general() -> Descriptor:
    """What the older routines take beside a matrix's arrays."""
    return Descriptor(cusparse.create_mat_descr(), cusparse.destroy_mat_descr)


def routine(name: str, dtype: DType) -> Any:
    return getattr(cusparse, PREFIX[dtype.char] + name)


def one_and_zero(dtype: DType) -> tuple[int, int]:
    return constant(1, dtype)[0], constant(0, dtype)[0]


def workspace(nbytes: int) -> Any:
    return cupy.cuda.alloc(max(nbytes, 1))


def flat(x: Array) -> Array:
    """One column as a vector, for which cuSPARSE has faster routines."""
    return x[:, 0] if x.shape[1:] == (1,) else x
