"""One RMM pool under both CuPy and Dask, since two allocators starve each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator

from multigpu.backend.cuda.ipc import Shareable
from multigpu.backend.protocol import Memory

_INITIAL_BYTES = 2**26
_OUT_OF_MEMORY = 2
_SPARED_SHARE, _LEAST_SPARED_BYTES = 0.1, 2**30
"""A worker's context, its kernels, and the buffers of cuBLAS, cuSOLVER and NCCL lie outside."""


def _limit_within(share: int) -> int:
    """Return the bytes that a pool may take of a worker's share of the GPU."""
    spared = min(max(int(_SPARED_SHARE * share), _LEAST_SPARED_BYTES), share // 2)
    return (share - spared) // 256 * 256


def _layers(resource: Any) -> list[Any]:
    upstream = _layers(resource.get_upstream()) if hasattr(resource, "get_upstream") else []
    return [resource, *upstream]


def _from_rmm(size: int) -> Any:
    """At the runtime's own error, CuPy's pool frees what it has kept, and tries again."""
    try:
        return rmm_cupy_allocator(size)
    except MemoryError:
        raise cupy.cuda.runtime.CUDARuntimeError(_OUT_OF_MEMORY) from None


class Pool:
    """Installs a pool for one of a GPU's `sharers`, unless the worker was given an allocator.

    `maximum` is that allocator's largest pool, if it has one, since RMM does not tell.
    """

    def __init__(self, sharers: int, maximum: int | None) -> None:
        resource = rmm.mr.get_current_device_resource()
        self.total: int = cupy.cuda.runtime.memGetInfo()[1]
        """The bytes of the GPU, or of the MIG instance."""
        limit = _limit_within(self.total // sharers)
        self._is_ours = isinstance(resource, rmm.mr.CudaMemoryResource)
        if self._is_ours:
            # Under a limiting adaptor the pool doubles as needed, and keeps its blocks. With a
            # maximum of its own it would take half of that at once, and free blocks at the cap.
            resource = rmm.mr.LimitingResourceAdaptor(resource, limit)
            resource = rmm.mr.PoolMemoryResource(resource, _INITIAL_BYTES)
        self.statistics = rmm.mr.StatisticsResourceAdaptor(resource)
        rmm.mr.set_current_device_resource(self.statistics)
        cupy.cuda.set_allocator(rmm_cupy_allocator)
        cupy.get_default_memory_pool().free_all_blocks()

        layers = _layers(resource)
        self._pool = next((r for r in layers if isinstance(r, rmm.mr.PoolMemoryResource)), None)
        self._plain = isinstance(layers[-1], rmm.mr.CudaMemoryResource)
        adaptors = (r for r in layers if isinstance(r, rmm.mr.LimitingResourceAdaptor))
        caps = [r.get_allocation_limit() for r in adaptors] + ([maximum] if maximum else [])
        self.limit: int = min(caps, default=max(limit, self._pool.pool_size() if self._pool else 0))
        """The most bytes that the worker counts on."""

    @property
    def shareable(self) -> Shareable:
        """For how long another process may keep one of the pool's blocks open."""
        if self._pool is None or not self._plain:
            return Shareable.NEVER
        # RMM does not say whether someone else's pool has a maximum, so assume that it has.
        return Shareable.ALWAYS if self._is_ours else Shareable.WHILE_ALLOCATED

    @contextmanager
    def recycling(self) -> Iterator[None]:
        """Put CuPy's own pool in front for this thread, since RMM is called through Python."""
        front = cupy.cuda.MemoryPool(_from_rmm)
        try:
            with cupy.cuda.using_allocator(front.malloc):
                yield
        finally:
            front.free_all_blocks()

    def memory(self) -> Memory:
        used = self.statistics.allocation_counts.current_bytes
        reserved = self._pool.pool_size() if self._pool else used
        reachable = reserved + cupy.cuda.runtime.memGetInfo()[0]
        return Memory(used, max(0, min(reachable, self.limit) - used))
