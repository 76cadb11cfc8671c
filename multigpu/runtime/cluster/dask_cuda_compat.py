"""The undocumented names by which a Dask-CUDA worker's memory is set up.

Each has a test in tests/runtime/test_devices.py. `dask_compat` has all the other such names.
"""

from __future__ import annotations

import logging
from typing import Any

from distributed import Worker
from distributed.worker_memory import parse_memory_limit


def maximum_pool_size(worker: Worker) -> int | None:
    """Return the bytes of `rmm_maximum_pool_size`, if that caps a pool of this worker's."""
    for plugin in worker.plugins.values():
        if type(plugin).__name__ == "RMMSetup" and plugin.initial_pool_size:
            return plugin.maximum_pool_size
    return None


def set_spill_limit(worker: Worker, nbytes: int) -> None:
    """Change the `device_memory_limit` of a worker that has one."""
    worker.data.device_buffer.n = nbytes


def without_asking_nvml(
    settings: dict[str, Any], device_memory_limit: int | None, workers: int
) -> dict[str, Any]:
    """Return settings with which a `LocalCUDACluster` does not ask NVML for a card's memory."""
    from dask_cuda.device_host_file import DeviceHostFile

    given, logger = settings.get("memory_limit", "auto"), logging.getLogger("multigpu")
    on_host = parse_memory_limit(given, 1, workers, logger=logger)
    store = DeviceHostFile, {"device_memory_limit": device_memory_limit, "memory_limit": on_host}
    # A worker looks its GPU up in NVML, which Dask does not start while its diagnostics are off.
    preload = [*settings.get("preload", ()), "import pynvml; pynvml.nvmlInit()"]
    return {"data": store, **settings, "preload": preload}
