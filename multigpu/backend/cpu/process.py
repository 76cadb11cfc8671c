"""Setting up a process for arithmetic."""

from __future__ import annotations

import ctypes
import platform
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune(blas_threads: int) -> None:
    """For a worker that we started."""
    threadpool_limits(blas_threads)
    if platform.libc_ver()[0] == "glibc":
        # Dask has glibc hand even small temporaries back to the kernel, and faulting them in
        # again takes longer than the arithmetic on them.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**23)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)


@cache
def keep_temporaries() -> None:
    """Stop temporaries being faulted in afresh, without changing the process's settings.

    glibc recycles blocks up to the size of the largest that it has been given back.
    """
    np.empty(2**23, np.uint8)
