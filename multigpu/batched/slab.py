"""What a step of `iterate` on the workers knows of its place, and how it reaches other slabs."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

from multigpu.backend.protocol import Array, Backend
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.regions import spans


class Slab(NamedTuple):
    """One rank's share of axis 0. `sizes` are those of all ranks."""

    backend: Backend
    communicator: Communicator
    sizes: tuple[int, ...]

    @property
    def rows(self) -> slice:
        return spans(self.sizes)[self.communicator.rank]

    @property
    def height(self) -> int:
        return self.sizes[self.communicator.rank]

    @property
    def total(self) -> int:
        return sum(self.sizes)

    def gathered(self, x: Array) -> Array:
        """Return every rank's `x`, which all have one shape, along a new first axis."""
        xp, ranks = self.backend.xp, self.communicator
        return ranks.allgather(
            xp.ascontiguousarray(x), out=xp.empty((ranks.size, *x.shape), x.dtype)
        )

    def exchanged(self, parts: Sequence[Array], shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        """Send each rank its part, and return what each has sent here, which has that shape."""
        xp, own = self.backend.xp, self.communicator.rank
        sends = {r: xp.ascontiguousarray(x) for r, x in enumerate(parts) if r != own}
        receives = {r: xp.empty(shapes[r], parts[own].dtype) for r in sends}
        self.communicator.exchange(sends, receives)
        return [receives.get(r, parts[own]) for r in range(len(parts))]

    def joined(self, x: Array) -> Array:
        """Return the whole of an array of which each rank has its rows."""
        shapes = [(size, *x.shape[1:]) for size in self.sizes]
        return self.backend.xp.concatenate(self.exchanged([x] * len(shapes), shapes))

    def neighbours(self, x: Array, periodic: bool) -> list[Array | None]:
        """Return the row before this rank's `x` and the row after it, where there are such."""
        xp, own, count = self.backend.xp, self.communicator.rank, self.communicator.size
        peers = [
            (own + side) % count if periodic or 0 <= own + side < count else None
            for side in (-1, 1)
        ]
        ends = {own: xp.stack([x[0], x[-1]])}
        others = {peer: xp.empty_like(ends[own]) for peer in peers if peer not in (None, own)}
        self.communicator.exchange(dict.fromkeys(others, ends[own]), others)
        ends.update(others)
        return [None if peer is None else ends[peer][1 - k][None] for k, peer in enumerate(peers)]


current_slab: ContextVar[Slab | None] = ContextVar("slab", default=None)


def origin_of(shape: Sequence[int]) -> tuple[int, ...]:
    """Return where an array in this process starts in the whole, for errors to name positions."""
    slab = current_slab.get()
    if slab and shape and shape[0] == slab.height:
        return slab.rows.start, *[0] * (len(shape) - 1)
    return (0,) * len(shape)
