"""Asking the driver which GPUs there are, without CuPy and without making a context."""

from __future__ import annotations

import ctypes


def visible_gpus() -> list[int]:
    """The memory, in bytes, of each GPU that this process may use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status in (34, 100):  # a stub of the library; no device
        return []
    if status:
        raise RuntimeError(
            f"the CUDA driver failed to start (error {status}); check nvidia-smi, "
            "or pass backend='cpu'"
        )
    sizes = []
    for ordinal in range(count.value):
        device, size = ctypes.c_int(), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        sizes.append(size.value)
    return sizes
