"""Moving the rows of shared vectors to the ranks whose part of a matrix multiplies them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from multigpu.backend.protocol import Array, Backend
from multigpu.runtime.comm.communicator import Communicator


class Ghosts(NamedTuple):
    """A rank owns some rows of a vector, and its *extended* form has all those that it needs."""

    backend: Backend
    communicator: Communicator
    sends: Mapping[int, Array | slice]
    """Which of its own rows each rank needs, itself included."""
    places: Mapping[int, slice]
    """Where each rank's rows lie in the extended form."""
    height: int
    """The number of its own rows."""

    @property
    def extent(self) -> int:
        return max((place.stop for place in self.places.values()), default=0)

    @property
    def own(self) -> slice:
        return self.places.get(self.communicator.rank, slice(0, 0))

    @property
    def _are_none(self) -> bool:
        """Whether the extended form is the rank's own rows."""
        return self.extent == self.height == self.own.stop - self.own.start

    def fill(self, x: Array, extended: Array) -> None:
        """Bring the other ranks' rows of `x` into the C-contiguous `extended`."""
        rank, contiguous = self.communicator.rank, self.backend.xp.ascontiguousarray
        self.communicator.exchange(
            {p: contiguous(_taken(x, rows)) for p, rows in self.sends.items() if p != rank},
            {p: extended[place] for p, place in self.places.items() if p != rank},
        )

    def extended(self, x: Array) -> Array:
        """Return the extended form, which may be `x` itself."""
        out = x
        if not self._are_none:
            out = self.backend.xp.empty((self.extent, *x.shape[1:]), x.dtype)
            out[self.own] = _taken(x, self.sends.get(self.communicator.rank, slice(0, 0)))
        self.fill(x, out)
        return out

    def summed(self, extended: Array) -> Array:
        """Return this rank's rows of the sum of all ranks' `extended`, which may be overwritten."""
        xp, rank, sides = self.backend.xp, self.communicator.rank, extended.shape[1:]
        parts = {
            p: xp.empty((_count(rows), *sides), extended.dtype)
            for p, rows in self.sends.items()
            if p != rank
        }
        self.communicator.exchange(
            {p: extended[place] for p, place in self.places.items() if p != rank}, parts
        )
        out = extended
        if not self._are_none:
            out = xp.zeros((self.height, *sides), extended.dtype)
            out[self.sends.get(rank, slice(0, 0))] = extended[self.own]
        for peer, part in parts.items():
            out[self.sends[peer]] += part
        return out


def _taken(x: Array, rows: Array | slice) -> Array:
    return x[rows] if isinstance(rows, slice) else x.take(rows, axis=0)


def _count(rows: Array | slice) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)
