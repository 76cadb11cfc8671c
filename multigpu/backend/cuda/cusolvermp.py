"""cuSOLVERMp, an optional library, for matrices that lie block-cyclically on several GPUs."""

from __future__ import annotations

import ctypes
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


def eigh(
    connection: Connection, shape: tuple[int, int], n: int, block: int, a: Array, v: Array
) -> tuple[Array, int]:
    """Return the eigenvalues on the host, and the library's verdict, which is 0 for success.

    `a` is this rank's part of a lower triangle, and is overwritten. `v` gets its part of the
    eigenvectors. The ranks go down the columns of a grid of this `shape`.
    """
    mp, stream, kind = bindings(), cupy.cuda.get_current_stream(), DATA_TYPE[a.dtype.char]
    handle, grids = _handle(a.device.id, stream.ptr), _grids.setdefault(connection, {})
    if shape not in grids:
        by_columns = mp.GridMapping.COL_MAJOR
        grids[shape] = mp.create_device_grid(handle, connection.address, *shape, by_columns)
    values, info = cupy.empty(n, np.finfo(a.dtype).dtype), cupy.zeros(1, np.int32)
    layout = mp.create_matrix_desc(
        grids[shape], kind, n, n, block, block, 0, 0, leading_dimension(a)
    )
    try:
        matrix, vectors = ((x.data.ptr, 1, 1, layout) for x in (a, v))
        job = ctypes.addressof(_WITH_VECTORS)
        problem = handle, job, LOWER, n, *matrix, values.data.ptr, *vectors, kind
        on_device, on_host = mp.syevd_buffer_size(*problem)
        # Neither pointer may be null, and version 0.8 mishandles a pinned workspace on the host.
        work, host = cupy.cuda.alloc(on_device + 1), np.empty(on_host + 1, np.uint8)
        mp.syevd(*problem, work.ptr, on_device, host.ctypes.data, on_host, info.data.ptr)
        stream.synchronize()
    finally:
        mp.destroy_matrix_desc(layout)
    return values.get(), int(info.get()[0])
