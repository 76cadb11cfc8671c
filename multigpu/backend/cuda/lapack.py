"""Factorizations of one panel by cuSOLVER's 64-bit calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.cuda import blas, matrices, panel, staging
from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.host import HOST
from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array
from multigpu.errors import out_of_range

DATA_TYPE = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType
_INFO_BYTES = 512  # keeps the workspace after it aligned
_LARGEST_OFFSET = 2**31 - 1
"""Before CUDA 13.4 update 1, Xgetrf's row swaps overflow on a column that starts beyond this."""


@cache
def default_parameters() -> int:
    return cusolverDn.create_params()


def _start(
    routine: Any, arguments: tuple[object, ...], workspace: tuple[int, int]
) -> Callable[[], int | None]:
    """Queue a factorization. The result waits for it, and gives the pivot it reports, from 0."""
    on_device, on_host = workspace
    memory, host = cupy.cuda.alloc(_INFO_BYTES + on_device), np.empty(on_host, np.uint8)
    info, device = memory.ptr, memory.ptr + _INFO_BYTES
    routine(*arguments, device, on_device, host.ctypes.data if on_host else 0, on_host, info)
    return partial(_reported, routine, memory, host)


def _reported(routine: Any, memory: Any, host: Array) -> int | None:
    """The workspaces are arguments so that they outlive the factorization."""
    status = staging.read_integer(memory.ptr, 4)
    if status < 0:
        raise RuntimeError(f"cuSOLVER refused argument {-status} of {routine.__name__}")
    return status - 1 if status else None


def start_potrf(handle: int, a: Array) -> Callable[[], int | None]:
    kind = DATA_TYPE[a.dtype.char]
    matrix = LOWER, a.shape[0], kind, a.data.ptr, leading_dimension(a)
    return _start_named("xpotrf", handle, *matrix, kind)


def getrf(handles: Callable[[str], int], a: Array) -> Array:
    if program := panel.program_for(a):
        work = panel.Factoring(handles("blas"), program, a)
        work.factor(0, a.shape[1])
        pivots = HOST.download(work.pivots, pinned=False)
    else:
        pivots = _getrf_by_halves(handles, a)
    if not np.isfinite(HOST.download(a.diagonal(), pinned=False)).all():
        raise out_of_range()
    return pivots


def _getrf_by_halves(handles: Callable[[str], int], a: Array) -> Array:
    """Halve the columns until cuSOLVER can address them."""
    n = a.shape[1]
    if n == 1 or n * leading_dimension(a) <= _LARGEST_OFFSET:
        return _getrf_of_cusolver(handles("solver"), a)
    k = n // 2
    left, right = a[:, :k], a[:, k:]
    first = _getrf_by_halves(handles, left)
    _swap_rows(right, first)
    # U12 = L11^-1 A12, and A22 -= L21 U12
    blas.trsm(handles("blas"), left[:k], right[:k], lower=True, trans="N", unit=True, right=False)
    blas.gemm(handles("blas"), -1, left[k:], right[:k], 1, right[k:], ("N", "N"))
    second = _getrf_by_halves(handles, right[k:])
    _swap_rows(left[k:], second)
    return np.concatenate([first, k + second])


def _swap_rows(a: Array, pivots: Array) -> None:
    order = row_order(pivots, len(a))
    moved = np.flatnonzero(order != np.arange(len(a)))
    rows = cupy.empty((len(moved), a.shape[1]), a.dtype)
    matrices.take_rows(a, cupy.asarray(order[moved]), out=rows)
    matrices.put_rows(rows, cupy.asarray(moved), out=a)


def _getrf_of_cusolver(handle: int, a: Array) -> Array:
    kind, pivots = DATA_TYPE[a.dtype.char], cupy.empty(a.shape[1], np.int64)
    matrix = handle, default_parameters(), *a.shape, kind, a.data.ptr, leading_dimension(a)
    workspace = cusolverDn.xgetrf_buffer_size(*matrix, kind)
    _start(cusolverDn.xgetrf, (*matrix, pivots.data.ptr, kind), workspace)()
    return pivots.get() - 1


def geqrf(handle: int, a: Array) -> Array:
    kind, tau = DATA_TYPE[a.dtype.char], cupy.empty(min(a.shape), a.dtype)
    matrix = *a.shape, kind, a.data.ptr, leading_dimension(a)
    run("xgeqrf", handle, *matrix, kind, tau.data.ptr, kind)
    return tau


def run(name: str, handle: int, *arguments: object) -> int | None:
    """Run a 64-bit routine that takes the same arguments as the query for its workspace."""
    return _start_named(name, handle, *arguments)()


def _start_named(name: str, handle: int, *arguments: object) -> Callable[[], int | None]:
    arguments = handle, default_parameters(), *arguments
    workspace = getattr(cusolverDn, f"{name}_buffer_size")(*arguments)
    return _start(getattr(cusolverDn, name), arguments, workspace)
