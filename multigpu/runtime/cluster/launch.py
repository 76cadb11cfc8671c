"""Starting a cluster on this machine."""

from __future__ import annotations

import logging
import math
import os
import warnings
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Literal

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed import Client, LocalCluster

from multigpu.backend.cuda import inventory, nvml
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster import dask_cuda_compat
from multigpu.runtime.cluster.cluster import (
    STALL_TIMEOUT,
    Cluster,
    check_stall_timeout,
)
from multigpu.runtime.cluster.plugin import BackendPlugin
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.memory_budget import share_of_job
from multigpu.runtime.data.operands import check_choice, positive_integer

_BEYOND_ANY_POOL = 2**60
"""A spill limit that each worker replaces, once it knows the size of its own device."""

_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}

_started: tuple[tuple[object, ...], Cluster] | None = None


def start(
    workers: int | None = None,
    *,
    backend: Literal["auto", "cuda", "cpu"] = "auto",
    device_memory_limit: int | float | str | None = "auto",
    protocol: Literal["tcp", "ucx"] = "tcp",
    **options: Any,
) -> Cluster:
    """Start workers on this machine, and make them the place where Dask arrays are computed.

    Called again, as from a re-run cell, it returns the running cluster if the arguments match,
    and otherwise closes that one first. A script must call it under
    ``if __name__ == "__main__":``, because the workers import the script.

    Parameters
    ----------
    workers
        By default one for each visible GPU, or up to four on the CPU. More workers than GPUs
        share them, and divide their memory.
    backend
        "auto" takes the GPUs, or the CPU if there is none, and says so. "cuda" then raises.
    device_memory_limit
        What a GPU worker stores before it spills to the host: bytes, text such as "20GB", or a
        fraction of the GPU. None never spills.
    protocol
        "ucx" is for InfiniBand on a trusted network. It listens on every interface.
    **options
        `stall_timeout`, the seconds without progress that raise `WorkerLostError` (300), and
        any argument of `dask_cuda.LocalCUDACluster` or `distributed.LocalCluster`.
    """
    global _started
    if workers is not None:
        workers = positive_integer("workers", workers)
    if "n_workers" in options:
        raise ValueError("pass the number of workers as workers=, not n_workers=")
    check_choice("backend", backend, ("auto", "cuda", "cpu"))
    check_choice("protocol", protocol, ("tcp", "ucx"))
    stall_timeout = check_stall_timeout(options.pop("stall_timeout", STALL_TIMEOUT))
    gpus = _usable_gpus(backend)
    if protocol == "ucx":
        _check_ucx(gpus)

    arguments = workers, gpus, device_memory_limit, protocol, stall_timeout, options
    if _started:
        (previous, cluster), _started = _started, None
        if previous == arguments and dask_compat.is_running(cluster.client):
            _started = previous, cluster
            return cluster
        cluster.close()

    if backend == "auto" and not gpus:
        logging.getLogger("multigpu").warning("multigpu: found no GPU, so starting CPU workers")
    settings = {**_LOOPBACK, "threads_per_worker": 1, **options}
    if "interface" in options:
        del settings["host"]
    if protocol == "ucx" or "security" not in options:
        settings["protocol"] = protocol
    if nvml.withholds_memory():
        # Dask's scheduler and workers, even those on the CPU, would fail on that refusal.
        dask.config.set({"distributed.diagnostics.nvml": False})
    if gpus:
        local, plugin = _gpu_cluster(workers, gpus, device_memory_limit, settings)
    else:
        local, plugin = _cpu_cluster(workers or min(CPU_COUNT, 4), settings)
    owned = [local]
    try:
        owned.append(Client(local))
        team = Workers(owned[-1], plugin, stall_timeout)
        dask_compat.send_promptly(team.client)
        team.roster()
    except BaseException:
        for thing in reversed(owned):
            thing.close()
        raise
    _started = arguments, Cluster(team, owned)
    return _started[1]


def _usable_gpus(backend: str) -> int:
    gpus = 0 if backend == "cpu" else len(visible_gpus())
    if backend == "cuda" and not gpus:
        raise RuntimeError(
            "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass backend='cpu'"
        )
    needs = ("cupy", "dask_cuda", "nvmath", "rmm") if gpus else ()
    if missing := [name for name in needs if not find_spec(name)]:
        raise RuntimeError(
            f"there is a GPU, but {', '.join(missing)} cannot be imported; install multigpu with "
            "its cuda12 or cuda13 extra, or pass backend='cpu'"
        )
    return gpus


def _check_ucx(gpus: int) -> None:
    if not gpus:
        raise ValueError("protocol='ucx' is for GPU workers; leave it out on the CPU")
    if not find_spec("distributed_ucxx"):
        raise RuntimeError("protocol='ucx' needs multigpu's ucx12 or ucx13 extra")
    warnings.warn(
        "UCX listens on every network interface, and a Dask port runs whatever it is sent; "
        "use protocol='ucx' only on a network that you trust",
        stacklevel=3,
    )


class _CpuCluster(dask_compat.KeepsNannies, LocalCluster):
    pass


def _cpu_cluster(workers: int, settings: dict[str, Any]) -> tuple[Any, BackendPlugin]:
    threads = max(1, CPU_COUNT // (workers * settings["threads_per_worker"]))
    cluster = _CpuCluster(n_workers=workers, **_within_cgroup(settings, workers))
    return cluster, BackendPlugin(blas_threads=threads)


def _within_cgroup(settings: dict[str, Any], workers: int) -> dict[str, Any]:
    """Divide the job's memory among the workers, where Dask would divide the whole host's."""
    if settings.get("memory_limit", "auto") == "auto" and (share := share_of_job(workers)):
        return {**settings, "memory_limit": share}
    return settings


def _gpu_cluster(
    workers: int | None, gpus: int, device_memory_limit: object, settings: dict[str, Any]
) -> tuple[Any, BackendPlugin]:
    if (devices := _devices(settings.get("CUDA_VISIBLE_DEVICES"))) is not None:
        settings["CUDA_VISIBLE_DEVICES"], gpus = devices, len(devices)
    workers = workers or gpus
    settings = _within_cgroup(settings, workers)
    limit, fraction = _spill_limit(device_memory_limit)
    if nvml.withholds_memory():
        settings = dask_cuda_compat.without_asking_nvml(settings, limit, workers)
    cluster = dask_compat.sharing_cuda_cluster(
        n_workers=workers, device_memory_limit=limit, **settings
    )
    return cluster, BackendPlugin(sharers=math.ceil(workers / gpus), spill_fraction=fraction)


def _devices(given: Any) -> list[Any] | None:
    """Return the GPUs to deal, or None for the visible cards, which Dask-CUDA finds by itself."""
    if given is None:
        if not (under_mig := inventory.names_under_mig()):
            return None
        # A process may see only one of the instances that the variable lists.
        given = os.environ.get("CUDA_VISIBLE_DEVICES") or under_mig
    return given.split(",") if isinstance(given, str) else list(given)


def _spill_limit(given: Any) -> tuple[int | None, float | None]:
    """Return `device_memory_limit` in bytes, and as a fraction of the GPU if it is one."""
    if given in ("auto", "default"):
        return _BEYOND_ANY_POOL, None
    with suppress(TypeError, ValueError):
        if 0 < float(given) <= 1 and str(given) != "1":  # Dask-CUDA reads a plain 1 as one byte.
            return _BEYOND_ANY_POOL, float(given)
    return parse_bytes(given or 0) or None, None
