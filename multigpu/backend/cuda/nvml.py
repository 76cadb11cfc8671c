"""How busy a GPU is, as nvidia-smi reports it."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def _handle(pci_bus_id: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)


def utilisation(pci_bus_id: str) -> float | None:
    """None where the driver does not say, as under MIG."""
    import pynvml  # Dask-CUDA depends on it

    try:
        return pynvml.nvmlDeviceGetUtilizationRates(_handle(pci_bus_id)).gpu / 100
    except pynvml.NVMLError:
        return None
