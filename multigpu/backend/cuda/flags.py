"""How a fast kernel tells the host which items of its batch need the careful path."""

from __future__ import annotations

import cupy
import numpy as np

from multigpu.backend.cuda.staging import read_integer
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import nearby


class Flags:
    """A byte for each item, and a last one for the whole batch, all zero at first."""

    def __init__(self, count: int) -> None:
        self._count, self._memory = count, cupy.cuda.alloc(count + 1)
        self._memory.memset_async(0, count + 1, cupy.cuda.get_current_stream())
        self.address: int = self._memory.ptr

    def verdict(self) -> int:
        """The last byte, once the kernel has finished."""
        return read_integer(self.address + self._count, 1)

    def raised(self) -> Array:
        (flags,) = nearby(cupy.ndarray((self._count,), np.uint8, self._memory))
        return cupy.asarray(np.flatnonzero(flags))
