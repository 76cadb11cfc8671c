"""How a fast kernel tells the host which items of its batch need the careful path."""

from __future__ import annotations

import cupy
import numpy as np

from multigpu.backend.cuda.staging import read_integer
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import nearby


class Flags:
    """A byte for each item, and then one for the whole batch, all zero at first.

    With `growth`, a second such set follows for solutions that have grown, the batch's byte first.
    """

    def __init__(self, count: int, *, growth: bool = False) -> None:
        size = (count + 1) * (1 + growth)
        self._count, self._growth, self._memory = count, growth, cupy.cuda.alloc(size)
        self._memory.memset_async(0, size, cupy.cuda.get_current_stream())
        self.address: int = self._memory.ptr

    def verdict(self) -> int:
        """The batch's byte, once the kernel has finished."""
        self._any_grown, verdict = divmod(
            read_integer(self.address + self._count, 1 + self._growth), 256
        )
        return verdict

    def raised(self) -> Array:
        if self._count == 1:  # The verdict has said it.
            return cupy.zeros(1, np.int64)
        (flags,) = nearby(cupy.ndarray((self._count,), np.uint8, self._memory))
        return cupy.asarray(np.flatnonzero(flags))

    def grown(self) -> Array:
        """On the host, the items that had grown at the last `verdict`."""
        if not self._any_grown:
            return np.empty(0, np.int64)
        flags = cupy.ndarray((self._count,), np.uint8, self._memory + (self._count + 2))
        return np.flatnonzero(flags.get())
