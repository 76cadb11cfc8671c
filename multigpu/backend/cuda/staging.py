"""Reading a few bytes from a GPU, through pinned buffers that each thread keeps."""

from __future__ import annotations

import threading
from typing import Any

import cupy

from multigpu.backend.cuda.host import POOL
from multigpu.backend.protocol import Array

_TO_HOST = cupy.cuda.runtime.memcpyDeviceToHost
_per_thread = threading.local()


def _pinned(size: int) -> tuple[Array, int]:
    """This thread's buffer of `size` bytes, and its address."""
    buffers: dict[Any, tuple[Array, int]] = vars(_per_thread)
    if size not in buffers:
        buffer = POOL.take(size)
        buffers[size] = buffer, buffer.ctypes.data
    return buffers[size]


def start_reading(address: int, size: int) -> Array:
    """Host bytes that will be valid once the current stream is done, until a read of like size."""
    buffer, target = _pinned(1 << size.bit_length())
    cupy.cuda.runtime.memcpyAsync(
        target, address, size, _TO_HOST, cupy.cuda.get_current_stream().ptr
    )
    return buffer[:size]


def read_integer(address: int, size: int) -> int:
    """Of at most 4 bytes, after waiting for the current stream."""
    value = start_reading(address, size)
    cupy.cuda.get_current_stream().synchronize()
    return int.from_bytes(value, "little", signed=True)
