"""Numbers that a time loop passes again at every step, kept on the device after their first use."""

from __future__ import annotations

import cupy

from multigpu.backend.protocol import Array

_SLOTS, _SLOT_BYTES = 1024, 16


class Constants:
    """The table lies outside the pools, and a full one is dropped once nothing refers to it."""

    def __init__(self) -> None:
        self._known: dict[object, Array] = {}

    def get(self, x: Array) -> Array:
        key = x.tobytes(), x.dtype, x.shape
        if key not in self._known:
            if not len(self._known) % _SLOTS:
                self._known, self._table = {}, cupy.cuda.Memory(_SLOTS * _SLOT_BYTES)
            slot = cupy.cuda.MemoryPointer(self._table, len(self._known) * _SLOT_BYTES)
            (there := cupy.ndarray(x.shape, x.dtype, slot)).set(x)
            cupy.cuda.get_current_stream().synchronize()  # Any stream may use it from now on.
            self._known[key] = there
        return self._known[key]
