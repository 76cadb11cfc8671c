"""Which backend an array belongs to. CuPy is imported only once a GPU is really wanted."""

from __future__ import annotations

import sys
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from multigpu.backend.cpu.backend import CpuBackend
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.backend.protocol import Array, Backend

if TYPE_CHECKING:
    from multigpu.backend.cuda.backend import CudaBackend

_DLPACK_CUDA = (2, 13)  # device and managed memory

CPU: Backend = CpuBackend()


def cuda_backend(device: int | None = None) -> CudaBackend:
    """This process's backend for a GPU, by default the current one."""
    return _cuda().on_device(device)


@cache
def _cuda() -> Any:
    try:
        import multigpu.backend.cuda.backend as cuda
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"working on a GPU needs {error.name}; install multigpu with its cuda12 or cuda13 extra"
        ) from error
    return cuda


@cache
def has_gpu() -> bool:
    """Whether this process could hold a CuPy array."""
    return bool(find_spec("cupy") and find_spec("nvmath") and visible_gpus())


def is_cupy(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def gpu_of(x: Any) -> int | None:
    """The GPU that holds `x`, or None if it is not on one."""
    if is_cupy(x):
        return x.data.device_id  # several times quicker than asking by DLPack
    if not isinstance(x, np.ndarray) and hasattr(x, "__dlpack_device__"):
        kind, device = x.__dlpack_device__()
        return int(device) if kind in _DLPACK_CUDA else None
    return None


def backend_of(*arrays: Any) -> Backend:
    """The backend of the GPU that holds any of `arrays`, or else the CPU's."""
    gpus = {gpu_of(x) for x in arrays} - {None}
    if len(gpus) > 1:
        raise ValueError(
            f"the operands are on different GPUs, {sorted(map(str, gpus))}; move them to one, "
            "or onto the workers with mg.asarray"
        )
    return cuda_backend(gpus.pop()) if gpus else CPU


def to_host(x: Array, *, pinned: bool = False) -> Array:
    """`x` as a NumPy array, in the memory order that it has.

    Pinned memory is quicker, but is not for the caller's results, since the host cannot swap it.
    """
    if (gpu := gpu_of(x)) is None:
        return np.asarray(x)
    return cuda_backend(gpu).download(x, pinned=pinned)


def overwrite(out: Array, values: Array) -> None:
    """Copy a contiguous array into one of the same shape, on the host or on a GPU."""
    if is_cupy(out) and isinstance(values, np.ndarray):
        out.set(values)
    else:
        out[...] = values
