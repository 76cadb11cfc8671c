"""Reading and writing a region of a row-major array that lies in a file.

The file is not mapped: mapped pages count against a worker's memory, and a file that shrinks would
kill the worker with a signal.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.files.chunking import PIECE_BYTES, Shape
from multigpu.runtime.data.regions import Region

_PAGE = 4096


class Strided(NamedTuple):
    descriptor: int
    offset: int
    shape: Shape

    def read(self, region: Region, out: Array) -> None:
        """Raises `EOFError` if the file ends too soon."""
        for start, span, part in self._runs(region, out, gap=_PAGE):
            direct = span == part.nbytes and part.flags.c_contiguous
            buffer = part.reshape(-1).view(np.uint8) if direct else np.empty(span, np.uint8)
            done = 0
            while done < span:
                if not (count := os.preadv(self.descriptor, [buffer[done:].data], start + done)):
                    raise EOFError
                done += count
            if not direct:
                part[...] = np.ndarray(part.shape, part.dtype, buffer, 0, self._strides(part))

    def write(self, region: Region, x: Array) -> None:
        for start, span, part in self._runs(region, x, gap=0):
            buffer, done = np.ascontiguousarray(part).reshape(-1).view(np.uint8), 0
            while done < span:
                done += os.pwrite(self.descriptor, buffer[done:].data, start + done)

    def _strides(self, x: Array) -> Shape:
        return tuple(x.itemsize * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))

    def _runs(self, region: Region, x: Array, gap: int) -> Iterator[tuple[int, int, Array]]:
        """Parts of `x`, each with its first byte in the file and its length there.

        Rows that are less than `gap` bytes apart come as one part, with what lies between them.
        """
        strides = self._strides(x)
        first = self.offset + sum(s.start * step for s, step in zip(region, strides, strict=True))
        waiting = [(first, x)] if x.size else []
        while waiting:
            start, part = waiting.pop()
            span = x.itemsize + sum((n - 1) * s for n, s in zip(part.shape, strides, strict=True))
            rows = math.prod(part.shape[:-1])
            if span == part.nbytes or span <= min(PIECE_BYTES, part.nbytes + gap * rows):
                yield start, span, part
                continue
            axis = next(i for i, size in enumerate(part.shape) if size > 1)
            half, before = part.shape[axis] // 2, (slice(None),) * axis
            waiting.append((start + half * strides[axis], part[(*before, slice(half, None))]))
            waiting.append((start, part[(*before, slice(half))]))
