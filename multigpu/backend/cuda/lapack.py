"""Factorizations of one panel by cuSOLVER's 64-bit calls."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

from multigpu.backend.cuda import programs, staging
from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array
from multigpu.errors import out_of_range

DATA_TYPE = {"f": 0, "d": 1, "F": 4, "D": 5}  # cudaDataType
_OUT_OF_RANGE = -1000
_INFO_BYTES = 512  # keeps the workspace after it aligned


@cache
def default_parameters() -> int:
    return cusolverDn.create_params()


def _start(
    routine: Any, arguments: tuple[object, ...], workspace: tuple[int, int], check: Array = None
) -> Callable[[], int | None]:
    """Queue a factorization. The result waits for it, and gives the pivot it reports, from 0.

    That raises if the diagonal of the matrix `check` is not finite afterwards.
    """
    on_device, on_host = workspace
    memory, host = cupy.cuda.alloc(_INFO_BYTES + on_device), np.empty(on_host, np.uint8)
    info, device = memory.ptr, memory.ptr + _INFO_BYTES
    routine(*arguments, device, on_device, host.ctypes.data if on_host else 0, on_host, info)
    if check is not None:
        count, step = check.shape[1], leading_dimension(check) + 1
        look = kernel(programs.swaps(check.dtype), "check_diagonal")
        look((-(-count // 128),), (128,), (check, step, count, info, _OUT_OF_RANGE))
    return partial(_reported, routine, memory, host)


def _reported(routine: Any, memory: Any, host: Array) -> int | None:
    """The workspaces are arguments so that they outlive the factorization."""
    status = staging.read_integer(memory.ptr, 4)
    if status == _OUT_OF_RANGE:
        raise out_of_range()
    if status < 0:
        raise RuntimeError(f"cuSOLVER refused argument {-status} of {routine.__name__}")
    return status - 1 if status else None


def start_potrf(handle: int, a: Array) -> Callable[[], int | None]:
    kind = DATA_TYPE[a.dtype.char]
    matrix = LOWER, a.shape[0], kind, a.data.ptr, leading_dimension(a)
    return _start_named("xpotrf", handle, *matrix, kind)


def getrf(handle: int, a: Array) -> Array:
    kind, count = DATA_TYPE[a.dtype.char], a.shape[1]
    matrix = handle, default_parameters(), *a.shape, kind, a.data.ptr, leading_dimension(a)
    pivots = cupy.empty(count, np.int64)
    workspace = cusolverDn.xgetrf_buffer_size(*matrix, kind)
    _start(cusolverDn.xgetrf, (*matrix, pivots.data.ptr, kind), workspace, a)()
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
