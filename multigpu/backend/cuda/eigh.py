"""Hermitian eigenproblems by cuSOLVER's divide and conquer, batched while they are small."""

from __future__ import annotations

import sys

import cupy
import numpy as np
from nvmath.bindings import cusolver, cusolverDn

from multigpu.backend.cuda import lapack
from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.ordering import put_in_order
from multigpu.backend.protocol import Array
from multigpu.errors import not_converged

_BATCHED_UP_TO = 512
_WORKSPACE_BYTES = 2**30
_BYTES_PER_MATRIX = 2**19
"""The batched routine wants this much for the smallest matrix, and fails on very large batches."""
_LARGEST_UNDER_CUDA_12, _FIRST_OF_CUDA_13 = 23_000, 12_000
"""An order that CUDA 12's solver still takes, and the first version of cuSOLVER with no limit."""


def largest_order() -> int:
    """Return an order up to which this release of cuSOLVER is known to solve a problem."""
    return _LARGEST_UNDER_CUDA_12 if cusolver.get_version() < _FIRST_OF_CUDA_13 else sys.maxsize


def eigh(handle: int, a: Array, vectors: bool) -> Array:
    count, n, _ = a.shape
    values = cupy.empty((count, n), np.finfo(a.dtype).dtype)
    kind, real = lapack.DATA_TYPE[a.dtype.char], lapack.DATA_TYPE[values.dtype.char]

    def problem(i: int) -> tuple[int, ...]:
        return int(vectors), LOWER, n, kind, a[i].data.ptr, n, real, values[i].data.ptr, kind

    if count == 1 or n > _BATCHED_UP_TO:
        failed = not all(_converges(handle, n, problem(i)) for i in range(count))
    else:
        info = cupy.zeros(count, np.int32)
        step = _WORKSPACE_BYTES // (_BYTES_PER_MATRIX + 6 * a[0].nbytes)
        hosts = []  # These must outlive the calls that are queued.
        for i in range(0, count, step):
            given, size = (handle, lapack.default_parameters(), *problem(i)), min(step, count - i)
            on_device, on_host = cusolverDn.xsyev_batched_buffer_size(*given, size)
            work = cupy.cuda.alloc(on_device)
            hosts.append(np.empty(on_host, np.uint8))
            buffers = work.ptr, on_device, hosts[-1].ctypes.data, on_host
            cusolverDn.xsyev_batched(*given, *buffers, info[i:].data.ptr, size)
            del work
        failed = bool(info.get().any())
    if failed:
        raise not_converged("cuSOLVER's eigensolver")
    put_in_order(values, [a] if vectors else [], descending=False)
    return values


def _converges(handle: int, n: int, problem: tuple[int, ...]) -> bool:
    try:
        return lapack.run("xsyevd", handle, *problem) is None
    except cusolver.cuSOLVERError as error:
        # The exact limit depends on the release and the job, so cuSOLVER gets to try first.
        if n <= largest_order():
            raise
        raise ValueError(
            f"CUDA 12's eigensolver stops near order {_LARGEST_UNDER_CUDA_12}, and this problem "
            f"has {n}; use CUDA 13, or give one matrix at a time with block=2048, which splits it"
        ) from error
