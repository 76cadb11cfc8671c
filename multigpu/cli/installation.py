"""What one host has installed: the libraries, the driver, the GPUs and their links."""

from __future__ import annotations

import os
import platform
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

import multigpu as mg
from multigpu.backend.cuda.inventory import Inventory, take_inventory
from multigpu.runtime.monitoring.formatting import counted, in_bytes

_LIBRARIES = r"numpy|scipy|dask|distributed|zarr|python-flint"
_GPU_LIBRARIES = (
    r"(cupy|dask-cuda|rmm|nvmath-python|numba-cuda|nccl4py|distributed-ucxx"
    r"|nvidia-(cublas|cusolver|cusparse|cuda-nvrtc|nccl))(-cu.*)?"
)
_GPU_MODULES = "cupy", "dask_cuda", "nvmath", "rmm", "numba_cuda"
_OLDEST_CUDA, _OLDEST_CAPABILITY = 12, (7, 5)
_SHARED_MEMORY, _LEAST_SHARED_BYTES = "/dev/shm", 2**29


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def examine(backend: str) -> list[Finding]:
    """Check this host's installation for the backend that is wanted: "auto", "cuda" or "cpu"."""
    installed = {
        re.sub(r"[_.]", "-", str(d.name).lower()): d.version for d in metadata.distributions()
    }
    python = f"multigpu {mg.__version__}, Python {platform.python_version()}"
    found = [Finding("libraries", "ok", f"{python}, {_listed(installed, _LIBRARIES)}")]
    return found if backend == "cpu" else [*found, *_cuda(installed, wanted=backend == "cuda")]


def _listed(installed: dict[str, str], pattern: str) -> str:
    names = sorted(name for name in installed if re.fullmatch(pattern, name))
    return ", ".join(f"{name} {installed[name]}" for name in names)


def _cuda(installed: dict[str, str], *, wanted: bool) -> Iterator[Finding]:
    absent: Literal["failed", "warning"] = "failed" if wanted else "warning"
    try:
        inventory = take_inventory()
    except RuntimeError as error:
        yield Finding("driver", "failed", str(error), "reboot if the driver has been updated")
        return
    if inventory is None:
        fix = "for a GPU, install NVIDIA's driver; start a container with --gpus all"
        yield Finding("driver", absent, "none: libcuda.so.1 cannot be loaded", fix)
        return
    detail = "runs CUDA up to {}.{}".format(*inventory.cuda)
    if inventory.cuda[0] < _OLDEST_CUDA:
        yield Finding(
            "driver", "failed", detail, f"install a driver for CUDA {_OLDEST_CUDA} or later"
        )
    else:
        yield Finding("driver", "ok", detail)
    if not inventory.gpus:
        shown = f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        fix = "see nvidia-smi, unset that variable, or ask the batch system for GPUs"
        yield Finding("GPUs", absent, f"none is visible, and {shown}", fix)
        return
    yield from _devices(inventory)
    yield _shared_memory()
    yield _gpu_libraries(installed, inventory.cuda[0])
    yield _cusolvermp(installed, inventory.cuda[0])


def _devices(inventory: Inventory) -> Iterator[Finding]:
    for i, gpu in enumerate(inventory.gpus):
        capability = "compute capability {}.{}".format(*gpu.capability)
        detail = f"{gpu.name}, {in_bytes(gpu.memory)}, {capability}"
        if gpu.capability < _OLDEST_CAPABILITY:
            fix = "it is older than Turing; if it fails, leave it out of CUDA_VISIBLE_DEVICES"
            yield Finding(f"GPU {i}", "warning", detail, fix)
        else:
            yield Finding(f"GPU {i}", "ok", detail)
    kinds = list(inventory.links.values())
    if apart := [f"{i} and {j}" for (i, j), kind in inventory.links.items() if not kind]:
        fix = "their data may cross through the host; nvidia-smi topo -m shows which GPUs are close"
        yield Finding("links", "warning", f"no peer access between GPUs {', '.join(apart)}", fix)
    else:
        pairs = (f"{counted(kinds.count(kind), 'pair')} by {kind}" for kind in dict.fromkeys(kinds))
        yield Finding("links", "ok", ", ".join(pairs) or "one GPU needs none")


def _shared_memory() -> Finding:
    """NCCL keeps buffers in /dev/shm, of which a container has only 64 MB by default."""
    try:
        free = shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        free = 0
    detail = f"{in_bytes(free)} free in {_SHARED_MEMORY}"
    if free >= _LEAST_SHARED_BYTES:
        return Finding("shared memory", "ok", detail)
    fix = "start the container with --shm-size=1g, or mount a memory-backed volume there"
    return Finding("shared memory", "warning", f"{detail}; NCCL between GPUs may need more", fix)


def _suited(driver: int) -> int:
    """Return the version of CUDA whose extras suit the driver."""
    return min(max(driver, _OLDEST_CUDA), 13)


def _builds(installed: dict[str, str]) -> set[int]:
    """Return the versions of CUDA that the installed libraries were built for."""
    matches = (re.fullmatch(r"(?:cupy-cuda|rmm-cu)(\d+)x?", name) for name in installed)
    return {int(match[1]) for match in matches if match}


def _cusolvermp(installed: dict[str, str], driver: int) -> Finding:
    """It is optional, and only the package for CuPy's version of CUDA is ever loaded."""
    cuda = min(_builds(installed), default=_suited(driver))
    name, install = "cuSOLVERMp", f'pip install "multigpu[cusolvermp{cuda}]"'
    if not (detail := _listed(installed, r"nvidia-cusolvermp-cu\d+")):
        return Finding(
            name, "ok", f"not installed; it is optional, for eigh across GPUs: {install}"
        )
    if f"nvidia-cusolvermp-cu{cuda}" not in installed:
        return Finding(name, "warning", f"{detail} is not used with CUDA {cuda}", install)
    return Finding(name, "ok", detail)


def _gpu_libraries(installed: dict[str, str], driver: int) -> Finding:
    name, detail = "GPU libraries", _listed(installed, _GPU_LIBRARIES)
    install, builds = f'pip install "multigpu[cuda{_suited(driver)}]"', _builds(installed)
    if len(builds) > 1 or max(builds, default=0) > driver:
        built = " and ".join(map(str, sorted(builds)))
        fault = f"built for CUDA {built}, and the driver is for {driver}: {detail}"
        return Finding(name, "failed", fault, f"in a new environment, {install}")
    if missing := [module for module in _GPU_MODULES if not find_spec(module)]:
        return Finding(name, "failed", f"{', '.join(missing)} cannot be imported", install)
    return Finding(name, "ok", detail)
