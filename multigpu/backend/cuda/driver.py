"""Asking the driver which GPUs there are, without CuPy and without making a context.

This file also runs as a script, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import subprocess
import sys
import uuid

_ANSWER_SECONDS = 30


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


def uuid_of(ordinal: int) -> str:
    """Return the UUID of a GPU or of a MIG instance. The driver must have started."""
    driver, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    octets = ctypes.create_string_buffer(16)
    status = driver.cuDeviceGet(ctypes.byref(device), ordinal)
    if status := status or driver.cuDeviceGetUuid_v2(octets, device):
        raise RuntimeError(f"the CUDA driver cannot identify GPU {ordinal} (error {status})")
    return str(uuid.UUID(bytes=octets.raw))


def first_gpu_of_a_new_process() -> str | None:
    """Return the UUID of the GPU that `CUDA_VISIBLE_DEVICES` puts first, or None if it is unknown.

    The driver reads that variable once, so only a new process can tell what it means at present.
    """
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None


if __name__ == "__main__" and visible_gpus():
    print(uuid_of(0))
