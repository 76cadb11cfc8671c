"""Setting up a worker process of our own for arithmetic."""

from __future__ import annotations

import ctypes
import platform

from threadpoolctl import threadpool_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune(blas_threads: int) -> None:
    threadpool_limits(blas_threads)
    if platform.libc_ver()[0] == "glibc":
        # Dask has glibc hand even small temporaries back to the kernel, and faulting them in
        # again takes longer than the arithmetic on them.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**23)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
