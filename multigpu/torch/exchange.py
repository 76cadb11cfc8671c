"""Calling a function of NumPy's or CuPy's arrays on the memory of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from multigpu.backend.protocol import Array
from multigpu.backend.select import cuda_backend

DTYPES = {"f": torch.float32, "d": torch.float64, "F": torch.complex64, "D": torch.complex128}


def on_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with an array for each tensor, and return a tensor for each of its results.

    The first argument is a tensor, on the device of them all. The results are C-contiguous and
    share no memory with the arguments or each other, as the operators promise to the compiler.
    """
    return (_on_gpu if arguments[0].is_cuda else _on_cpu)(function, arguments)


def _on_cpu(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    given = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in arguments]
    taken = [x for x in given if isinstance(x, np.ndarray)]

    def storage_of(x: Array) -> Any:
        is_shared = any(np.may_share_memory(x, other) for other in taken)
        taken.append(x if x.flags.carray and not is_shared else x.copy())
        return torch.from_numpy(taken[-1].reshape(-1)).untyped_storage()

    return _as_tensors(function(*given), storage_of, arguments[0].device)


def _on_gpu(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Have CuPy work on PyTorch's current stream, and in memory from PyTorch's allocator.

    So no second pool starves PyTorch's, and a result is an ordinary tensor, whose memory PyTorch
    counts, and keeps from reuse by its usual rules for streams.
    """
    device = arguments[0].device
    backend = cuda_backend(device.index)
    stream = torch.cuda.current_stream(device.index).cuda_stream
    xp, blocks = backend.xp, WeakValueDictionary[int, Tensor]()
    allocate_in_cupy = xp.cuda.get_allocator()

    def allocate(size: int) -> Any:
        # A large factorization also has streams of its own, which PyTorch does not know of.
        if not size or xp.cuda.get_current_stream().ptr != stream:
            return allocate_in_cupy(size)
        block = torch.empty(size, dtype=torch.uint8, device=device)
        blocks[address := block.data_ptr()] = block
        return xp.cuda.MemoryPointer(xp.cuda.UnownedMemory(address, size, block, device.index), 0)

    def array_of(x: Tensor) -> Array:
        shape, dtype = tuple(x.shape), str(x.dtype).removeprefix("torch.")
        if not x.numel():
            return xp.empty(shape, dtype)
        # DLPack would take longer than a fused kernel, to order streams that are already the same.
        x = x.resolve_conj().resolve_neg()
        storage, size = x.untyped_storage(), x.element_size()
        memory = xp.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), storage, device.index)
        start = xp.cuda.MemoryPointer(memory, x.storage_offset() * size)
        return xp.ndarray(shape, dtype, start, [stride * size for stride in x.stride()])

    def storage_of(x: Array) -> Any:
        if not (x.flags.c_contiguous and x.data.ptr in blocks):
            x = x.copy("C")
        return blocks.pop(x.data.ptr).untyped_storage()

    with backend.task(), _stream_at(device.index, stream), xp.cuda.using_allocator(allocate):
        given = [array_of(x) if isinstance(x, Tensor) else x for x in arguments]
        return _as_tensors(function(*given), storage_of, device)


@lru_cache(maxsize=256)
def _stream_at(device: int, address: int) -> Any:
    """Return CuPy's object for a stream of the current device."""
    streams = cuda_backend(device).xp.cuda.Stream
    if not address:
        return streams.null
    return streams.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))


def _as_tensors(results: Any, storage_of: Callable[[Array], Any], device: torch.device) -> Any:
    """The tensors are no views, since autograd would forbid changing those in place."""
    if isinstance(results, tuple):
        return tuple(_as_tensors(x, storage_of, device) for x in results)
    dtype, shape = DTYPES[results.dtype.char], results.shape
    if not results.size:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage_of(results), 0, shape)
