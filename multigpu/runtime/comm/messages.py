"""Collectives made of messages, for CPU workers, for workers that share a GPU, and for threads.

A small array travels as bytes. A large one is lent: its payload takes the best route that is open,
such as CUDA IPC, and the sender waits for a receipt before it touches the array again.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import overwrite, to_host
from multigpu.runtime.comm.communicator import Members
from multigpu.runtime.comm.mailbox import Mailbox, Post
from multigpu.runtime.data import payload
from multigpu.runtime.data.payload import DevicePayload, Undelivered
from multigpu.runtime.monitoring.progress import Progress

LENT_BYTES = 2**18


@dataclass
class _Loan(DevicePayload):
    lent = True
    array: Array

    def arrays(self) -> Iterable[Array]:
        return [self.array]


class MessageTransport:
    queues = False

    def __init__(
        self, backend: Backend, rank: int, box: Mailbox, post: Post, progress: Progress
    ) -> None:
        self._backend, self._rank, self._progress = backend, rank, progress
        self._box, self._post = box, post

    def connect(self, groups: Sequence[Members]) -> None:
        """Any rank can already reach any other."""

    @property
    def has_lost_a_peer(self) -> bool:
        """Whether a peer has died, or has left the run with an error."""
        return self._box.error is not None

    def lending(self) -> None:
        """No library can use these connections."""

    def broadcast(self, members: Members, x: Array, root: int) -> None:
        if members[root] == self._rank:
            self._await_receipts(self._send(x, self._others(members)))
        else:
            self._receive(members[root], x)

    def allreduce(self, members: Members, x: Array, largest: bool) -> None:
        if x.nbytes <= LENT_BYTES:
            parts = self._small_arrays(members, x)
            with np.errstate(all="ignore"):
                overwrite(x, (np.maximum if largest else np.add).reduce(parts))
            return
        xp = np if isinstance(x, np.ndarray) else self._backend.xp
        if self._rank == members[0]:
            part = xp.empty_like(x)
            for peer in members[1:]:
                self._receive(peer, part)
                with np.errstate(all="ignore"):
                    (xp.maximum if largest else xp.add)(x, part, out=x)
        else:
            self._await_receipts(self._send(x, members[:1]))
        self.broadcast(members, x, 0)

    def allgather(self, members: Members, x: Array, out: Array) -> None:
        parts = dict(enumerate(out.reshape(len(members), -1)))
        parts.pop(members.index(self._rank))[...] = x
        self.exchange(members, dict.fromkeys(parts, x), parts)

    def exchange(
        self, members: Members, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> None:
        borrowers = [rank for peer, x in sends.items() for rank in self._send(x, [members[peer]])]
        for peer, x in receives.items():
            self._receive(members[peer], x)
        self._await_receipts(borrowers)

    def allgather_objects(self, members: Members, value: object) -> list[Any]:
        """Every member's small Python value."""
        return [pickle.loads(part) for part in self._allgather_bytes(members, pickle.dumps(value))]

    def _small_arrays(self, members: Members, x: Array) -> list[Array]:
        parts = self._allgather_bytes(members, to_host(x).tobytes())
        payload.received["host"] += x.nbytes * (len(members) - 1)
        return [np.frombuffer(part, x.dtype) for part in parts]

    def _allgather_bytes(self, members: Members, own: bytes) -> list[bytes]:
        for peer in self._others(members):
            self._post(peer, "data", own)
        return [own if rank == self._rank else self._take(rank) for rank in members]

    def _others(self, members: Members) -> list[int]:
        return [rank for rank in members if rank != self._rank]

    def _send(self, x: Array, peers: Sequence[int]) -> Sequence[int]:
        """Returns the peers that owe a receipt."""
        if lent := x.nbytes > LENT_BYTES:
            self._backend.record().wait()
        message = _Loan(x) if lent else to_host(x).tobytes()
        for peer in peers:
            self._post(peer, "data", message)
        return peers if lent else ()

    def _receive(self, peer: int, out: Array) -> None:
        message = self._take(peer)
        if isinstance(message, Undelivered):
            raise message.error
        if isinstance(message, _Loan):
            payload.copy_lent(message.array, out=out)
            self._backend.record().wait()
            self._post(peer, "receipt", b"")
        else:
            overwrite(out, np.frombuffer(message, out.dtype))
            payload.received["host"] += out.nbytes

    def _take(self, peer: int) -> Any:
        message = self._box.take(peer, "data", self._progress.check)
        self._progress.advance()
        return message

    def _await_receipts(self, peers: Sequence[int]) -> None:
        for peer in peers:
            self._box.take(peer, "receipt", self._progress.check)
