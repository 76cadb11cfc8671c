"""What the driver says of itself, its GPUs and their links, without CuPy and without a context."""

from __future__ import annotations

import ctypes
import os
from itertools import combinations
from typing import NamedTuple

from multigpu.backend.cuda import nvml
from multigpu.backend.cuda.driver import first_gpu_of_a_new_process, uuid_of, visible_gpus

_MAJOR, _MINOR = 75, 76
"""CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*"""
_MIG = "/MIG-"


class Gpu(NamedTuple):
    name: str
    memory: int
    capability: tuple[int, int]
    bus: str


class Inventory(NamedTuple):
    cuda: tuple[int, int]
    """The latest version of CUDA that the driver runs."""
    gpus: list[Gpu]
    links: dict[tuple[int, int], str | None]
    """For each pair of GPUs, how one reaches the other's memory, or None if it cannot."""


def take_inventory() -> Inventory | None:
    """Return None if there is no driver. Raises `RuntimeError` if it does not start."""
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
    by_nvlink = nvml.are_joined_by_nvlink(one.bus, other.bus)
    return "peer access" if by_nvlink is None else "NVLink" if by_nvlink else "PCIe"


def device_id(ordinal: int, name: str, bus: str) -> str:
    """Return a GPU's PCI bus id, followed for a MIG instance by that instance's UUID."""
    return f"{bus}{_MIG}{uuid_of(ordinal)}" if _is_instance(name, bus) else bus


def _is_instance(name: str, bus: str) -> bool:
    # NVML may refuse to answer inside an instance, whose name then still gives it away.
    return nvml.is_partitioned(bus) or "MIG" in name.split()


def names_under_mig() -> list[str]:
    """If a visible GPU is a MIG instance, return what `CUDA_VISIBLE_DEVICES` calls each GPU."""
    found = take_inventory()
    kinds = ["MIG" if _is_instance(g.name, g.bus) else "GPU" for g in (found.gpus if found else ())]
    return [f"{kind}-{uuid_of(i)}" for i, kind in enumerate(kinds)] if "MIG" in kinds else []


def check_dealt(ordinal: int, device_id: str) -> None:
    """Raise unless a worker's GPU is the one that Dask-CUDA has put first in its environment."""
    if len(nvml.accessible_cards()) == 1 and not is_mig_instance(device_id):
        return  # There is no other GPU to land on.
    if (dealt := first_gpu_of_a_new_process()) and dealt != (used := uuid_of(ordinal)):
        name = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        raise RuntimeError(
            f"a worker was dealt GPU {name} ({dealt}) but runs on another ({used}), because CUDA "
            "was used before the worker started; workers import the script, so move all that "
            'touches a GPU, in it and in its modules, under `if __name__ == "__main__":`'
        )


def is_mig_instance(device_id: str) -> bool:
    return _MIG in device_id


def nvlink_domain(device_id: str, host: str) -> str:
    """Return a name that the GPUs joined to this one by NVLink share, or "" if it has no NVLink."""
    # A MIG instance cannot use NVLink even if its card has it.
    if is_mig_instance(device_id) or not nvml.has_active_nvlink(device_id):
        return ""
    return nvml.fabric_of(device_id) or host
