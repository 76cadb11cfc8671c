"""The pool of pinned host memory. It needs no GPU library, since it is told how to pin a block.

Blocks are anonymous and private, so they go with their process. Huge pages, touched by several
threads, are pinned several times faster than CUDA allocates its own.
"""

from __future__ import annotations

import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from multigpu.backend.cpu import cgroup
from multigpu.backend.protocol import Array, Pinned
from multigpu.backend.staging import SLOT_BYTES, threads
from multigpu.errors import OutOfMemoryError

_HUGE_PAGE = 2**21
_MOST_WASTE = 1.125
_SPARE_BYTES = 2**27


class _Block(NamedTuple):
    memory: mmap.mmap
    unpin: Callable[[], None]
    idle_since: float = 0


class PinnedPool:
    """It holds little more than the most that was in use at once, and only what the host has."""

    def __init__(self, pin: Callable[[Array], Callable[[], None]]) -> None:
        self._pin, self._lock, self._bytes = pin, threading.Lock(), 0
        self._idle: list[_Block] = []
        self._returned: deque[_Block] = deque()
        """The collector may return a block in any thread, even one that holds the lock."""

    def take(self, nbytes: int) -> Array:
        """Return so many bytes, which come back to the pool when no view of them is left."""
        page = _HUGE_PAGE if nbytes > 8 * _HUGE_PAGE else mmap.PAGESIZE
        size = max(1, -(-nbytes // page)) * page
        block = self._reused(size) or self._made(size)
        lease = np.frombuffer(block.memory, np.uint8, nbytes)
        weakref.finalize(lease, self._give_back, block).atexit = False
        return lease

    def usage(self) -> Pinned:
        with self._lock:
            idle = sum(len(block.memory) for block in self._all_idle())
            return Pinned(self._bytes - idle, idle)

    def trim(self, idle_seconds: float) -> None:
        """Give the host back the blocks that have been idle for so long."""
        while self._free_oldest(time.monotonic() - idle_seconds):
            pass

    def _give_back(self, block: _Block) -> None:
        self._returned.append(block._replace(idle_since=time.monotonic()))

    def _all_idle(self) -> list[_Block]:
        while self._returned:
            self._idle.append(self._returned.popleft())
        return self._idle

    def _reused(self, size: int) -> _Block | None:
        with self._lock:
            sizes = ((len(block.memory), i) for i, block in enumerate(self._all_idle()))
            best = min((x for x in sizes if size <= x[0] <= _MOST_WASTE * size), default=None)
            return self._idle.pop(best[1]) if best else None

    def _free_oldest(self, idle_before: float) -> int:
        with self._lock:
            if not self._all_idle() or self._idle[0].idle_since > idle_before:
                return 0
            block = self._idle.pop(0)
            self._bytes -= len(block.memory)
        block.unpin()
        return len(block.memory)

    def _made(self, size: int) -> _Block:
        """Idle blocks of other sizes make way for the new one, but for a few that are small."""
        wanted = min(size, self.usage().idle - _SPARE_BYTES)
        while wanted > 0 and (freed := self._free_oldest(time.monotonic())):
            wanted -= freed
        if size > _SPARE_BYTES and size > cgroup.available_memory():
            self.trim(0)
            if size > (free := cgroup.available_memory()):
                raise OutOfMemoryError(size, free, "the host")
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
            with suppress(OSError):  # A kernel may lack huge pages.
                memory.madvise(advice)
        pages = np.frombuffer(memory, np.uint8)
        parts = np.split(pages, range(SLOT_BYTES, size, SLOT_BYTES))
        list(threads().map(lambda part: part[:: mmap.PAGESIZE].fill(0), parts))
        block = _Block(memory, self._pin(pages))
        with self._lock:
            self._bytes += size
        return block
