"""The CPU's host memory, which is its own: every copy is a plain one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from multigpu.backend.protocol import Array, DType, Event, Pinned


class CpuHost:
    def empty(self, shape: tuple[int, ...], dtype: DType, order: Literal["C", "F"]) -> Array:
        return np.empty(shape, dtype, order)

    def pin(self, x: Array) -> Callable[[], None]:
        return lambda: None

    def copy(self, x: Array, *, out: Array) -> Event:
        out[...] = x
        return Event()

    def pinned(self) -> Pinned:
        return Pinned(0, 0)

    def trim(self, idle_seconds: float) -> None:
        """Nothing is pooled."""
