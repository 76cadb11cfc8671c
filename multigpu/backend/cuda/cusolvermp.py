"""cuSOLVERMp, an optional library, for matrices that lie block-cyclically on several GPUs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.lapack import DATA_TYPE
from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array

if TYPE_CHECKING:
    from multigpu.backend.cuda.nccl import Connection

_WITH_VECTORS = ctypes.create_string_buffer(b"V")
_grids: WeakKeyDictionary[Connection, dict[tuple[int, int], int]] = WeakKeyDictionary()
"""Making one splits the connection twice, which takes seconds."""


def _package() -> str:
    return f"nvidia-cusolvermp-cu{cupy.cuda.runtime.runtimeGetVersion() // 1000}"


def is_installed() -> bool:
    return any(metadata.distributions(name=_package()))


@cache
def bindings() -> Any:
    """Return nvmath's bindings, with the library of the installed package loaded."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for dependency in ("cudart", "cublas", "cusolver", "nccl"):
        load_nvidia_dynamic_lib(dependency)
    (file,) = (x for x in metadata.files(_package()) or () if x.name == "libcusolverMp.so.0")
    ctypes.CDLL(str(file.locate()))
    from nvmath.bindings import cusolverMp

    return cusolverMp


@cache
def _handle(device: int, stream: int) -> int:
    return bindings().create(device, stream)


def grid_for(connection: Connection, shape: tuple[int, int]) -> tuple[int, int]:
    """Return a handle and a device grid, whose ranks go down its columns. All ranks call this."""
    mp, grids = bindings(), _grids.setdefault(connection, {})
    handle = _handle(cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr)
    if shape not in grids:
        by_columns = mp.GridMapping.COL_MAJOR
        grids[shape] = mp.create_device_grid(handle, connection.address, *shape, by_columns)
    return handle, grids[shape]


@contextmanager
def eigh(
    grid: tuple[int, int], n: int, block: int, a: Array, v: Array
) -> Iterator[Callable[[], tuple[Array, int]]]:
    """Allocate the workspace, and give the call that all ranks then make together.

    `a` is this rank's part of a lower triangle, and is overwritten. `v` gets its part of the
    eigenvectors. The call returns the eigenvalues on the host, and 0 for success.
    """
    mp, kind = bindings(), DATA_TYPE[a.dtype.char]
    values, info = cupy.empty(n, np.finfo(a.dtype).dtype), cupy.zeros(1, np.int32)
    layout = mp.create_matrix_desc(grid[1], kind, n, n, block, block, 0, 0, leading_dimension(a))
    matrix, vectors = ((x.data.ptr, 1, 1, layout) for x in (a, v))
    job = ctypes.addressof(_WITH_VECTORS)
    problem = grid[0], job, LOWER, n, *matrix, values.data.ptr, *vectors, kind

    def solve() -> tuple[Array, int]:
        mp.syevd(*problem, work.ptr, on_device, host.ctypes.data, on_host, info.data.ptr)
        cupy.cuda.get_current_stream().synchronize()
        return values.get(), int(info.get()[0])

    try:
        on_device, on_host = mp.syevd_buffer_size(*problem)
        # Neither pointer may be null, and version 0.8 mishandles a pinned workspace on the host.
        work, host = cupy.cuda.alloc(on_device + 1), np.empty(on_host + 1, np.uint8)
        yield solve
    finally:
        mp.destroy_matrix_desc(layout)
