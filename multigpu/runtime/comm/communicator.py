"""What one rank of a loop can do with the others: the collective interface."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import Empty
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import WorkerLostError
from multigpu.runtime.comm.control_channel import Mailbox
from multigpu.runtime.monitoring.telemetry import Curve

POLL_SECONDS = 0.05


class Group:
    """A rank on its own. With others, all must make the same calls in the same order."""

    rank = 0

    def reduce(self, x: Array, *, largest: bool = False) -> Array:
        """Replace a contiguous array by its sum over the ranks, the same on each, and return it."""
        return x

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Contiguous arrays, by rank."""

    def report(self, flops: float, curve: Curve | None = None) -> None:
        """Show progress, and raise if the loop must stop. Call it after waiting for the device."""


class MailGroup(Group):
    """Ranks on workers, whose arrays go by mail."""

    def __init__(
        self,
        box: Mailbox,
        rank: int,
        size: int,
        patience: float,
        is_wanted: Callable[[], bool],
        show: Callable[[float, Curve | None], None],
    ) -> None:
        self.rank, self.size = rank, size
        self.peers = [peer for peer in range(size) if peer != rank]
        self._box, self._patience, self._is_wanted, self._show = box, patience, is_wanted, show
        self._active = time.monotonic()

    @contextmanager
    def joined(self) -> Iterator[None]:
        yield

    def check(self) -> None:
        if self._box.error:
            raise self._box.error
        if not self._is_wanted():
            raise WorkerLostError("the loop was called off; run the operation again")
        if self.peers and time.monotonic() - self._active > self._patience:
            raise WorkerLostError(
                f"the workers of a loop have made no progress for {self._patience:g} s; look for "
                "one that is frozen or busy with another task, or raise stall_timeout"
            )

    def report(self, flops: float, curve: Curve | None = None) -> None:
        self._active = time.monotonic()
        self.check()
        self._show(flops, curve if self.rank == 0 else None)

    def _receive(self, sender: int) -> Any:
        while True:
            with suppress(Empty):
                return self._box.inbox(sender).get(timeout=POLL_SECONDS)
            self.check()

    def gather(self, value: object) -> list[Any]:
        """Every rank's host value."""
        self._box.post(value, self.peers)
        return [value if rank == self.rank else self._receive(rank) for rank in range(self.size)]

    def reduce(self, x: Array, *, largest: bool = False) -> Array:
        if self.peers:
            parts = [np.frombuffer(part, x.dtype) for part in self.gather(x.tobytes())]
            x[...] = (np.maximum if largest else np.add).reduce(parts).reshape(x.shape)
        return x

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        for peer, x in sends.items():
            self._box.post(x.tobytes(), [peer])
        for peer, x in receives.items():
            x[...] = np.frombuffer(self._receive(peer), x.dtype).reshape(x.shape)
