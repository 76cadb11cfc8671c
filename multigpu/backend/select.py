"""Which backend an array belongs to. CuPy is imported only once a GPU is really wanted."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from multigpu.backend.cpu.backend import CpuBackend
from multigpu.backend.protocol import Array, Backend, is_column_major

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


def is_cupy(x: object) -> bool:
    return type(x).__module__ == "cupy" and type(x).__name__ == "ndarray"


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


def to_host(x: Array) -> Array:
    """`x` as a NumPy array, in the memory order that it has."""
    if gpu_of(x) is None:
        return np.asarray(x)
    x = backend_of(x).asarray(x)
    return x.get(order="F" if is_column_major(x) else "C")


def overwrite(out: Array, values: Array) -> None:
    """Copy a contiguous array into one of the same shape, on the host or on a GPU."""
    if is_cupy(out) and isinstance(values, np.ndarray):
        out.set(values)
    else:
        out[...] = values
