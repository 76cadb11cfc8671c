"""Hermitian eigenproblems by cuSOLVER's divide and conquer, batched while they are small."""

from __future__ import annotations

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

from multigpu.backend.cuda import lapack
from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.ordering import put_in_order
from multigpu.backend.protocol import Array
from multigpu.errors import not_converged

_BATCHED_UP_TO = 512
_WORKSPACE_BYTES = 2**30
_BYTES_PER_MATRIX = 2**19
"""The batched routine wants this much for the smallest matrix, and fails on very large batches."""


def eigh(handle: int, a: Array, vectors: bool) -> Array:
    count, n, _ = a.shape
    values = cupy.empty((count, n), np.finfo(a.dtype).dtype)
    kind, real = lapack.DATA_TYPE[a.dtype.char], lapack.DATA_TYPE[values.dtype.char]

    def problem(i: int) -> tuple[int, ...]:
        return int(vectors), LOWER, n, kind, a[i].data.ptr, n, real, values[i].data.ptr, kind

    if count == 1 or n > _BATCHED_UP_TO:
        failed = any(lapack.run("xsyevd", handle, *problem(i)) is not None for i in range(count))
    else:
        info = cupy.zeros(count, np.int32)
        step = _WORKSPACE_BYTES // (_BYTES_PER_MATRIX + 6 * a[0].nbytes)
        for i in range(0, count, step):
            given, size = (handle, lapack.default_parameters(), *problem(i)), min(step, count - i)
            on_device, on_host = cusolverDn.xsyev_batched_buffer_size(*given, size)
            work, host = cupy.cuda.alloc(on_device), np.empty(on_host, np.uint8)
            buffers = work.ptr, on_device, host.ctypes.data, on_host
            cusolverDn.xsyev_batched(*given, *buffers, info[i:].data.ptr, size)
            cupy.cuda.get_current_stream().synchronize()  # before the host's buffer goes
        failed = bool(info.any())
    if failed:
        raise not_converged("cuSOLVER's eigensolver")
    put_in_order(values, [a] if vectors else [], descending=False)
    return values
