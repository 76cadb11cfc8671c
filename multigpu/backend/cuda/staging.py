"""Transfers between the host and a GPU through pinned buffers, which are made once and reused."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cupy
import numpy as np

from multigpu.backend.protocol import Array, is_column_major

_SLOT_BYTES = 2**23
_COPIERS = 4
"""One thread fills pinned memory at a fraction of the rate at which the GPU empties it."""

_TO_HOST = cupy.cuda.runtime.memcpyDeviceToHost
_per_thread = threading.local()


def _pinned(size: int) -> tuple[Array, int]:
    """This thread's buffer of `size` bytes, and its address."""
    buffers: dict[Any, tuple[Array, int]] = vars(_per_thread)
    if size not in buffers:
        buffer = np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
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


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPIERS, thread_name_prefix="multigpu-upload")


def upload(x: Array) -> Array:
    """A copy of a host array on the current device, in the same memory order."""
    x = np.asarray(x, x.dtype.newbyteorder("="))
    if x.nbytes <= _SLOT_BYTES:
        return cupy.asarray(x)
    if is_column_major(x):
        return _upload_rows(x.T).T
    return _upload_rows(x)


def _upload_rows(x: Array) -> Array:
    out = cupy.empty(x.shape, x.dtype)
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if x.flags.c_contiguous or x[0].nbytes > _SLOT_BYTES:
        x = x.reshape(-1)
    row_bytes = x.nbytes // len(x)
    step = _SLOT_BYTES // row_bytes

    def send(start: int) -> None:
        part, runtime = x[start : start + step], cupy.cuda.runtime
        slot = _pinned(_SLOT_BYTES)[0][: part.nbytes]
        slot.view(x.dtype).reshape(part.shape)[...] = part
        runtime.setDevice(device)
        target = out.data.ptr + start * row_bytes
        runtime.memcpyAsync(
            target, slot.ctypes.data, part.nbytes, runtime.memcpyHostToDevice, stream.ptr
        )
        stream.record().synchronize()  # before this thread fills its slot again

    sends = [_copiers().submit(send, start) for start in range(0, len(x), step)]
    try:
        for sent in sends:
            sent.result()
    finally:
        for sent in sends:
            sent.cancel()
    return out
