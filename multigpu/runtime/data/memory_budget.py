"""How much more a worker can take: on its device, and by spilling to the host."""

from __future__ import annotations

from typing import NamedTuple

from distributed import Worker
from distributed.system import MEMORY_LIMIT

from multigpu.backend.cpu import cgroup
from multigpu.backend.protocol import Backend, Memory
from multigpu.backend.select import CPU
from multigpu.errors import OutOfMemoryError
from multigpu.runtime.dask_compat import host_memory_limit, spill_limit

_PAUSE_FRACTION = 0.8
"""Dask pauses a worker at this fraction of its memory limit."""


class MemoryBudget(NamedTuple):
    capacity: int
    """The most bytes that the worker stores on its device."""
    free: int
    with_spilling: int
    """The bytes that it can still take on the device and the host, or 0 if it does not spill."""

    def refusal(self, need: int, at_once: int | None, who: str) -> OutOfMemoryError | None:
        """Given `at_once`, the rest may lie on the host. If that is not 0, the work is paged."""
        if at_once is None or not self.with_spilling:
            return OutOfMemoryError(need, self.free, who) if need > self.free else None
        if need <= min(self.free, self.capacity):
            return None
        # The device only holds copies of what is paged, and what it stores must make way.
        room = max(0, self.with_spilling - self.capacity * (at_once > 0 and need > self.capacity))
        if need > room:
            return OutOfMemoryError(need, room, f"{who}, with its host's memory,")
        return OutOfMemoryError(at_once, self.free, who) if at_once > self.free else None


def share_of_job(workers: int) -> int | None:
    """Return each worker's `memory_limit` if they are in a cgroup that Dask overlooks."""
    limit = cgroup.memory_limit()
    return limit // workers if limit and limit < MEMORY_LIMIT else None


def memory_of(worker: Worker, backend: Backend) -> Memory:
    used, free = backend.memory()
    if backend is CPU and (limit := host_memory_limit(worker)):
        free = min(free, max(0, int(_PAUSE_FRACTION * limit) - used))
    return Memory(used, free)


def budget_of(worker: Worker, backend: Backend) -> MemoryBudget:
    used, free = memory_of(worker, backend)
    if not (limit := spill_limit(worker)):
        return MemoryBudget(used + free, free, 0)
    on_host = memory_of(worker, CPU).free + backend.host.pinned().idle
    return MemoryBudget(min(limit, used + free), free, max(0, limit - used) + on_host)
