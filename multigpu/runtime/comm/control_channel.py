"""Messages between the running tasks of workers, over Dask's own connections and security.

A worker keeps its connection to each peer open between runs. If it closes, that peer is dead.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from distributed import Worker
from distributed.protocol import to_serialize

from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.comm.mailbox import Mailbox, Post, Topic

_HANDLER = "multigpu_channel"
_REMEMBERED = 1000
"""How many finished runs are remembered, so that their late messages can be dropped."""


class ControlChannel:
    """A worker's connections, and a mailbox for each run. It is made on the worker's event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._boxes: dict[str, Mailbox] = {}
        self._peers: dict[str, set[str]] = {}
        """For each remembered run, the workers that it is known to depend on."""
        self._links: dict[str, tuple[asyncio.Queue[Any], asyncio.Task[None]]] = {}
        dask_compat.accept_streams(worker, _HANDLER, self._receive)

    def open(self, job: str, addresses: Sequence[str], rank: int) -> tuple[Mailbox, Post]:
        """Return the mailbox of this worker's rank in a run, and the function by which it sends."""
        box = self._box(job)
        if box.opened:  # Dask is recomputing a lost result, and the peers will not take part.
            raise WorkerLostError("part of this result was lost; run the operation again")
        box.opened = True
        if peers := set(addresses) - {addresses[rank]}:
            self._loop.call_soon_threadsafe(self._watch, job, peers)

        def post(peer: int, topic: Topic, message: Any) -> None:
            if topic == "error":
                message = pickle.dumps(message)
            body = message if isinstance(message, bytes) else to_serialize(message)
            letter = {"to": (job, rank, topic), "body": body}
            self._loop.call_soon_threadsafe(self._enqueue, addresses[peer], letter)

        return box, post

    def close(self) -> None:
        for _, carrier in list(self._links.values()):
            carrier.cancel()

    def _box(self, job: str) -> Mailbox:
        return self._boxes.get(job) or self._boxes.setdefault(job, Mailbox())

    def _watch(self, job: str, peers: set[str]) -> None:
        self._depends_on(job, peers)
        for address in peers:
            self._link(address)

    def _depends_on(self, job: str, peers: set[str]) -> None:
        self._peers.setdefault(job, set()).update(peers)
        if len(self._boxes) > 2 * _REMEMBERED:
            for old in list(self._boxes)[:-_REMEMBERED]:
                del self._boxes[old]
                self._peers.pop(old, None)

    def _enqueue(self, address: str, letter: dict[str, Any]) -> None:
        self._link(address).put_nowait(letter)

    def _link(self, address: str) -> asyncio.Queue[Any]:
        if address not in self._links:
            outbox = asyncio.Queue[Any]()
            self._links[address] = outbox, asyncio.create_task(self._carry(address, outbox))
        return self._links[address][0]

    async def _carry(self, address: str, outbox: asyncio.Queue[Any]) -> None:
        async def write_all() -> None:
            while True:
                await comm.write(await outbox.get())

        try:
            with suppress(Exception):
                comm = await dask_compat.open_stream(self._worker, address, _HANDLER)
                try:
                    # The peer never answers, so the read ends only when the connection closes.
                    async with asyncio.TaskGroup() as both:
                        both.create_task(write_all())
                        both.create_task(comm.read())
                finally:
                    comm.abort()
        finally:
            del self._links[address]
            self._lose(address)

    async def _receive(self, comm: Any, origin: str) -> None:
        try:
            with suppress(Exception):
                while True:
                    self._deliver(origin, await comm.read())
        finally:
            comm.abort()
            self._lose(origin)

    def _deliver(self, origin: str, letter: dict[str, Any]) -> None:
        (job, sender, topic), body = letter["to"], letter["body"]
        self._box(job).deliver(sender, topic, pickle.loads(body) if topic == "error" else body)
        self._depends_on(job, {origin})

    def _lose(self, address: str) -> None:
        message = f"worker {address} has gone in the middle of a run; run the operation again"
        for job, peers in self._peers.items():
            if address in peers:
                self._box(job).fail(WorkerLostError(message))
