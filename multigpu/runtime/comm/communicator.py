"""The collectives that the ranks of a run share, for dense and sparse work alike."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.runtime.monitoring.progress import Progress

Members = tuple[int, ...]
"""Some of a run's ranks, by their numbers in the whole run."""
GridShape = tuple[int, int]


class Lender(Protocol):
    def __call__(self, seconds: float) -> AbstractContextManager[Any]:
        """Give a blocking NCCL connection of all ranks, which enter the block together.

        A library cannot be stopped halfway. So Cancel and the stall timeout wait for the block,
        for at most `seconds`. After that, or the loss of a rank, workers that are inside exit.
        """


class Transport(Protocol):
    """Carries flat arrays among `members`. Roots and peers are positions in that tuple."""

    queues: bool
    """Whether a call on device arrays returns at once, so that it overlaps other work."""

    def connect(self, groups: Sequence[Members]) -> None:
        """Prepare collectives within these groups. Every rank of the run calls this together."""

    def lending(self) -> Lender | None:
        """Return what lends the run's ranks to a library that calls NCCL itself, if it can."""

    def broadcast(self, members: Members, x: Array, root: int) -> None: ...

    def allreduce(self, members: Members, x: Array, largest: bool) -> None: ...

    def allgather(self, members: Members, x: Array, out: Array) -> None: ...

    def exchange(
        self, members: Members, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> None: ...


class Communicator:
    """One rank's view of a group of ranks, all of which make the same calls in the same order.

    Arrays must be contiguous, and may be on the host or on the rank's device. A call on a device
    array is ordered on the current stream, and may return before the data has moved. The ranks
    form a grid, numbered down its columns, so that neighbouring ranks share a column.
    """

    def __init__(
        self,
        transport: Transport | None = None,
        members: Members = (0,),
        rank: int = 0,
        progress: Progress | None = None,
        grid: GridShape | None = None,
    ) -> None:
        self.rank, self.size, self.grid = rank, len(members), grid or (1, len(members))
        self.progress = progress or Progress()
        self.queues = transport is None or transport.queues
        self._transport, self._members = transport, members

    def lending(self) -> Lender | None:
        return self._transport.lending() if self._transport else None

    def on_grid(self, grid: GridShape) -> Communicator:
        """The same ranks as another grid. Every rank calls this together."""
        other = Communicator(self._transport, self._members, self.rank, self.progress, grid)
        if self._transport and min(grid) > 1:
            self._transport.connect([other.row._members, other.column._members])
        return other

    @property
    def row(self) -> Communicator:
        """The ranks in this rank's row of the grid."""
        q, p = divmod(self.rank, self.grid[0])
        return Communicator(self._transport, self._members[p :: self.grid[0]], q, self.progress)

    @property
    def column(self) -> Communicator:
        """The ranks in this rank's column of the grid."""
        p = self.rank % self.grid[0]
        members = self._members[self.rank - p : self.rank - p + self.grid[0]]
        return Communicator(self._transport, members, p, self.progress)

    def broadcast(self, x: Array, root: int) -> Array:
        """Overwrite `x` with that of rank `root`, and return it."""
        if self._transport and self.size > 1 and x.size:
            self._transport.broadcast(self._members, _flat(x), root)
            self._count({root: x.nbytes})
        return x

    def allreduce(self, x: Array, *, largest: bool = False) -> Array:
        """Overwrite `x` with its sum or its maximum over the ranks, the same bits on each."""
        if self._transport and self.size > 1 and x.size:
            self._transport.allreduce(self._members, _flat(x), largest)
            self._count({(self.rank - 1) % self.size: x.nbytes})
        return x

    def allgather(self, x: Array, *, out: Array) -> Array:
        """Fill `out`, which is `size` times as long, with every rank's `x` in turn."""
        if self._transport and self.size > 1 and x.size:
            self._transport.allgather(self._members, _flat(x), _flat(out))
            self._count(dict.fromkeys(range(self.size), x.nbytes))
        else:
            _flat(out)[...] = _flat(x)
        return out

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Send arrays to other ranks and fill arrays from them. Ranks with neither may skip it."""
        sends, receives = ({r: _flat(x) for r, x in d.items() if x.size} for d in (sends, receives))
        if self._transport and (sends or receives):
            self._transport.exchange(self._members, sends, receives)
            self._count({peer: x.nbytes for peer, x in receives.items()})

    def allgather_objects(self, value: object) -> list[Any]:
        """Return every rank's small Python value."""
        if self.size == 1:
            return [value]
        own = pickle.dumps(value)
        (length,) = self.allreduce(np.array([len(own)]), largest=True)
        padded, out = np.frombuffer(own.ljust(length), np.uint8), np.empty((self.size, length), "B")
        return [pickle.loads(part.tobytes()) for part in self.allgather(padded, out=out)]

    def _count(self, nbytes: Mapping[int, int]) -> None:
        others = {self._members[peer]: size for peer, size in nbytes.items() if peer != self.rank}
        self.progress.count_received(Counter(others))


def _flat(x: Array) -> Array:
    if x.flags.c_contiguous:
        return x.reshape(-1)
    if x.flags.f_contiguous:
        return x.T.reshape(-1)
    raise ValueError(f"a collective needs a contiguous array, not one with strides {x.strides}")
