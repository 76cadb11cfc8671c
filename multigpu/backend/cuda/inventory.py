"""What the driver says of itself, its GPUs and their links, without CuPy and without a context."""

from __future__ import annotations

import ctypes
from itertools import combinations
from typing import NamedTuple

from multigpu.backend.cuda.driver import visible_gpus

_MAJOR, _MINOR = 75, 76
"""CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*"""


class Gpu(NamedTuple):
    name: str
    memory: int
    capability: tuple[int, int]
    bus: str


class Inventory(NamedTuple):
    cuda: tuple[int, int]
    """The latest version that the driver runs."""
    gpus: list[Gpu]
    links: dict[tuple[int, int], str | None]
    """For each pair of GPUs, how one reaches the other's memory, if it can."""


def take_inventory() -> Inventory | None:
    """None without a driver. Raises `RuntimeError` if there is one that does not start."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    sizes = visible_gpus()

    def number(function: str, *arguments: int) -> int:
        getattr(driver, function)(ctypes.byref(value := ctypes.c_int()), *arguments)
        return value.value

    def text(function: str, device: int) -> str:
        getattr(driver, function)(buffer := ctypes.create_string_buffer(256), 256, device)
        return buffer.value.decode(errors="replace")

    devices = [number("cuDeviceGet", ordinal) for ordinal in range(len(sizes))]
    gpus = [
        Gpu(
            text("cuDeviceGetName", device),
            size,
            (
                number("cuDeviceGetAttribute", _MAJOR, device),
                number("cuDeviceGetAttribute", _MINOR, device),
            ),
            text("cuDeviceGetPCIBusId", device),
        )
        for device, size in zip(devices, sizes, strict=True)
    ]
    links = {
        (i, j): _link(gpus[i], gpus[j])
        if number("cuDeviceCanAccessPeer", devices[i], devices[j])
        else None
        for i, j in combinations(range(len(gpus)), 2)
    }
    major, rest = divmod(number("cuDriverGetVersion"), 1000)
    return Inventory((major, rest // 10), gpus, links)


def _link(one: Gpu, other: Gpu) -> str:
    try:
        import pynvml
    except ImportError:
        return "peer access"
    try:
        pynvml.nvmlInit()
        handles = (pynvml.nvmlDeviceGetHandleByPciBusId(gpu.bus) for gpu in (one, other))
        status = pynvml.nvmlDeviceGetP2PStatus(*handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    except pynvml.NVMLError:
        return "peer access"
    return "NVLink" if status == pynvml.NVML_P2P_STATUS_OK else "PCIe"
