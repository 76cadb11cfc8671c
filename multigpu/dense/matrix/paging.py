"""Where a rank keeps its tiles: in slabs on the device, and on the host when that is full."""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import to_host

_IN_USE = 4
"""So many of the latest slabs stay on the device, since their caller may still hold views."""


@dataclass(eq=False)
class Slab:
    """A rectangle of a rank's local matrix, as one array. Either copy may be missing."""

    rows: slice
    columns: slice
    device: Array = None
    host: Array = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def on_host(self) -> Slab:
        unsaved = self.host is None and self.device is not None
        return replace(self, device=None, host=to_host(self.device) if unsaved else self.host)


class Pager:
    """Keeps at most `budget` bytes of slabs on the device, or without one all that are used."""

    def __init__(self, backend: Backend, budget: int | None = None) -> None:
        self._backend, self.budget = backend, budget
        self._resident: WeakKeyDictionary[Slab, int] = WeakKeyDictionary()

    def fetch(self, slab: Slab, dtype: DType, *, write: bool) -> Array:
        """Return the slab on the device. One that was never written to holds zeros."""
        if slab.device is None:
            nbytes = slab.shape[0] * slab.shape[1] * dtype.itemsize
            self._evict_for(nbytes)
            if slab.host is None:
                slab.device = self._backend.xp.zeros(slab.shape, dtype, order="F")
            else:
                slab.device = self._backend.asarray(slab.host)
            self._resident[slab] = nbytes
        elif self.budget is not None and slab in self._resident:
            self._resident[slab] = self._resident.pop(slab)
        if write:
            slab.host = None
        return slab.device

    def _evict_for(self, nbytes: int) -> None:
        """Drop the slabs that were used longest ago. Only those that changed are copied back."""
        if self.budget is None:
            return
        excess = sum(self._resident.values()) + nbytes - self.budget
        for slab in list(self._resident)[:-_IN_USE]:
            if excess > 0:
                excess -= self._resident.pop(slab)
                slab.device, slab.host = None, slab.on_host().host
