"""Copies between a GPU and the host: straight from pinned memory, and else through slots of it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from multigpu.backend import staging
from multigpu.backend.cuda.pinned import PinnedPool
from multigpu.backend.protocol import Array, DType, Event, Pinned, is_column_major

_SMALL_BYTES = 2**22
"""Up to this size, CuPy's own copy by one thread is as quick."""
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable
_LARGEST_PITCH = 2**31 - 1


def _pin(x: Array) -> Callable[[], None]:
    """Where the system limits pinned memory, the block still serves, and is only slower."""
    address = x.ctypes.data
    with suppress(runtime.CUDARuntimeError):
        runtime.hostRegister(address, x.nbytes, _FOR_ALL_GPUS)
        return lambda: runtime.hostUnregister(address)
    return lambda: None


POOL = PinnedPool(_pin)


class CudaHost:
    pin = staticmethod(_pin)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight: list[tuple[Any, Array]] = []

    def empty(self, shape: tuple[int, ...], dtype: DType, order: Literal["C", "F"]) -> Array:
        self._let_go()
        return np.ndarray(shape, dtype, POOL.take(math.prod(shape) * dtype.itemsize), order=order)

    def pinned(self) -> Pinned:
        self._let_go()
        return POOL.usage()

    def trim(self, idle_seconds: float) -> None:
        self._let_go()
        POOL.trim(idle_seconds)

    def copy(self, x: Array, *, out: Array) -> Event:
        up = isinstance(x, np.ndarray)
        host, device = (x, out) if up else (out, x)
        if is_column_major(host):
            host, device = host.T, device.T
        if not _are_alike(host, device) or (
            host.nbytes > staging.SLOT_BYTES and _is_pageable(host)
        ):
            self._through_slots(host, device, up)
        elif host.size:
            _queue(*((device, host) if up else (host, device)))
        return self._holding(host)

    def upload(self, x: Array) -> Array:
        """Return a copy on the current device, in the same memory order. `x` may change at once."""
        native = x.dtype.newbyteorder("=")
        if x.nbytes <= _SMALL_BYTES and not self._would_queue(x):
            return cupy.asarray(np.asarray(x, native))
        order: Literal["C", "F"] = "F" if is_column_major(x) else "C"
        out = cupy.empty(x.shape, native, order)
        if x.nbytes > _SMALL_BYTES:
            self.copy(x, out=out).wait()
            return out
        buffer, mapped = _mapped(x.shape, native, order)
        buffer[...] = x
        _copy_kernel()(mapped, out)
        self._holding(buffer)
        return out

    def download(self, x: Array, *, pinned: bool) -> Array:
        order: Literal["C", "F"] = "F" if is_column_major(x) else "C"
        if x.nbytes <= _SMALL_BYTES:
            if not self._would_queue(x):
                return x.get(order=order)
            buffer, mapped = _mapped(x.shape, x.dtype, order)
            _copy_kernel()(x, mapped)
            self._holding(buffer).wait()
            return buffer.copy(order)
        out = (self.empty if pinned else np.empty)(x.shape, x.dtype, order)
        self.copy(x, out=out).wait()
        return out

    def _through_slots(self, host: Array, device: Array, up: bool) -> None:
        """Copy arrays of any strides by way of the slots, and wait for that."""
        shape = staging.SLOTS, staging.piece_bytes(host.nbytes)
        slots = self.empty(shape, np.dtype(np.uint8), "C")
        copiers = staging.LocalCopiers(host, slots, to_slot=up)
        if not up:
            staging.drain(self, cupy.ascontiguousarray(device), slots, copiers)
        elif device.flags.c_contiguous:
            staging.fill(self, device, slots, copiers)
        else:
            staging.fill(self, packed := cupy.empty(device.shape, device.dtype), slots, copiers)
            device[...] = packed

    def _would_queue(self, x: Array) -> bool:
        """Whether a small copy would wait behind large ones. A kernel makes it instead.

        Copy engines finish one copy before they start another, whatever the streams.
        """
        self._let_go()
        return x.size > 0 and any(host.nbytes > _SMALL_BYTES for _, host in self._in_flight)

    def _holding(self, host: Array) -> Event:
        """Keep a host array until the current stream has done what is queued."""
        end = cupy.cuda.get_current_stream().record()
        self._let_go()
        with self._lock:
            self._in_flight.append((end, host))
        return Event(end)

    def _let_go(self) -> None:
        """Drop the host arrays of finished copies, so that their blocks can be used again."""
        with self._lock:
            self._in_flight = [(end, x) for end, x in self._in_flight if not end.done]


@cache
def _copy_kernel() -> Any:
    return cupy.ElementwiseKernel("T x", "T y", "y = x", "copy_over_the_bus")


def _mapped(shape: tuple[int, ...], dtype: DType, order: Literal["C", "F"]) -> tuple[Array, Array]:
    """Return a small pinned array, and the same memory as kernels see it."""
    host, device = cupyx.empty_pinned(shape, dtype, order), cupy.cuda.get_device_id()
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device)
    return host, cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), order=order)


def _is_pageable(x: Array) -> bool:
    return runtime.pointerGetAttributes(x.ctypes.data).type != runtime.memoryTypeHost


def _are_alike(host: Array, device: Array) -> bool:
    """Whether one call of CUDA's can copy them: both are contiguous, or both are spaced rows."""
    if not host.dtype.isnative:
        return False
    if host.flags.c_contiguous and device.flags.c_contiguous:
        return True
    return all(
        x.ndim == 2
        and (x.shape[1] == 1 or x.strides[1] == x.itemsize)
        and x.shape[1] * x.itemsize <= x.strides[0] <= _LARGEST_PITCH
        for x in (host, device)
    )


def _queue(out: Array, x: Array) -> None:
    to, source = (a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr for a in (out, x))
    how = runtime.memcpyDefault, cupy.cuda.get_current_stream().ptr
    if x.flags.c_contiguous and out.flags.c_contiguous:
        runtime.memcpyAsync(to, source, x.nbytes, *how)
    else:
        width = x.shape[1] * x.itemsize
        runtime.memcpy2DAsync(to, out.strides[0], source, x.strides[0], width, len(x), *how)


HOST = CudaHost()
