"""What NVML, the library behind nvidia-smi, says of a GPU. Dask-CUDA depends on its binding."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

Answer = TypeVar("Answer")


@cache
def _started() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _ask(question: Callable[..., Answer], *pci_bus_ids: str) -> Answer | None:
    """Return ``question(pynvml, *handles)``, or None if NVML is absent or declines to answer."""
    try:
        from pynvml import NVMLError
    except ImportError:
        return None
    try:
        nvml = _started()
        return question(nvml, *map(nvml.nvmlDeviceGetHandleByPciBusId, pci_bus_ids))
    except NVMLError:
        return None


def utilisation(pci_bus_id: str) -> float | None:
    """Return the fraction of time for which a GPU is busy, or None if unknown, as under MIG."""
    return _ask(lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100, pci_bus_id)


def is_partitioned(pci_bus_id: str) -> bool:
    """Return whether a card is known to be divided into MIG instances."""
    return bool(_ask(lambda nvml, gpu: nvml.nvmlDeviceGetMigMode(gpu)[0], pci_bus_id))


def has_active_nvlink(pci_bus_id: str) -> bool:
    """Return whether any of a card's NVLinks is known to be up."""

    def is_up(link: int) -> bool:
        return bool(_ask(lambda nvml, gpu: nvml.nvmlDeviceGetNvLinkState(gpu, link), pci_bus_id))

    # NVML answers with an error for each link that the card does not have.
    return any(map(is_up, range(_ask(lambda nvml: nvml.NVML_NVLINK_MAX_LINKS) or 0)))


def fabric_of(pci_bus_id: str) -> str | None:
    """Return the id of the fabric by which NVLink reaches other hosts' GPUs, if there is one."""

    def question(nvml: Any, gpu: Any) -> str | None:
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info := nvml.c_nvmlGpuFabricInfo_t()))
        # A lone host's switches also count as a fabric, whose cluster is all zeros.
        joined = info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(info.clusterUuid)
        return f"{bytes(info.clusterUuid).hex()}/{info.cliqueId}" if joined else None

    return _ask(question, pci_bus_id)


def are_joined_by_nvlink(one: str, other: str) -> bool | None:
    """Return whether NVLink joins the GPUs with these PCI bus ids, or None if that is unknown."""

    def question(nvml: Any, *gpus: Any) -> bool:
        status = nvml.nvmlDeviceGetP2PStatus(*gpus, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)

    return _ask(question, one, other)


def accessible_cards() -> list[str]:
    """Return the UUIDs of the cards that this process's cgroup or container admits, in order.

    `CUDA_VISIBLE_DEVICES` has no effect on this list, which is empty if NVML does not answer.
    """

    def uuid_of(index: int) -> str | None:
        return _ask(lambda nvml: nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index)))

    count = _ask(lambda nvml: nvml.nvmlDeviceGetCount()) or 0
    return sorted(filter(None, map(uuid_of, range(count))))


def withholds_memory() -> bool:
    """Return whether NVML refuses to tell a card's memory, as it does to users of MIG instances."""

    def refuses(nvml: Any, index: int) -> bool:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        try:
            nvml.nvmlDeviceGetMemoryInfo(card)
        except nvml.NVMLError_NoPermission:
            return True
        return False

    count = _ask(lambda nvml: nvml.nvmlDeviceGetCount()) or 0
    return any(_ask(partial(refuses, index=index)) for index in range(count))
