"""Messages between the running tasks of one loop, over Dask's own connections and security.

Each rank keeps a connection to every other. One that closes without a goodbye means a dead peer.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from distributed import Worker
from distributed.comm import connect
from distributed.core import Status

from multigpu.errors import WorkerLostError

_HANDLER = "multigpu_mail"
_REMEMBERED = 1000
_GOODBYE = b""


class Mailbox:
    """One rank's, for one loop."""

    def __init__(self) -> None:
        self.opened = self.closed = False
        self.error: BaseException | None = None
        """Why the loop must stop: a peer's own error, or its loss."""
        self._inboxes: dict[int, SimpleQueue[Any]] = {}
        self._outboxes: dict[int, asyncio.Queue[bytes]] = {}
        self._carriers: list[Any] = []

    def inbox(self, sender: int) -> SimpleQueue[Any]:
        return self._inboxes.get(sender) or self._inboxes.setdefault(sender, SimpleQueue())

    def fail(self, error: BaseException) -> None:
        if not (self.error or self.closed):
            self.error = error

    def open(self, worker: Worker, job: str, addresses: Sequence[str], rank: int) -> None:
        if self.opened:  # Dask is recomputing a lost result, for which the peers will not come
            raise WorkerLostError("part of this result was lost; run the operation again")
        self.opened, self._loop = True, worker.loop.asyncio_loop
        for peer, address in enumerate(addresses):
            if peer != rank:
                outbox = self._outboxes[peer] = asyncio.Queue()
                carry = self._carry(worker, address, {"job": job, "sender": rank}, outbox)
                self._carriers.append(asyncio.run_coroutine_threadsafe(carry, self._loop))

    async def _carry(
        self, worker: Worker, address: str, header: dict[str, Any], outbox: asyncio.Queue[bytes]
    ) -> None:
        try:
            comm = await connect(address, **worker.connection_args)
            try:
                await comm.write({"op": _HANDLER, "reply": False, **header})
                while message := await outbox.get():
                    await comm.write(message)
                await comm.write(_GOODBYE)
                await comm.close()
            finally:
                comm.abort()
        except OSError:
            self.fail(_gone(f"worker {address}"))

    def post(self, value: object, to: Sequence[int]) -> None:
        self._send(pickle.dumps(value, protocol=5), to)

    def _send(self, message: bytes, to: Sequence[int]) -> None:
        for peer in to:
            self._loop.call_soon_threadsafe(self._outboxes[peer].put_nowait, message)

    def close(self, error: BaseException | None) -> None:
        """The peers raise `error` too, so the caller sees the cause whoever reports first."""
        peers = list(self._outboxes)
        if error:
            with suppress(Exception):
                self.post(error, peers)
        self._send(_GOODBYE, peers)
        self.closed, self.error = True, None
        self._inboxes, self._outboxes = {}, {}


def _gone(who: str) -> WorkerLostError:
    return WorkerLostError(f"{who} has gone in the middle of a loop; run the operation again")


class PostOffice:
    """A worker's mailboxes. Mail may arrive before its task has started."""

    def __init__(self, worker: Worker) -> None:
        self._boxes: dict[str, Mailbox] = {}
        worker.handlers[_HANDLER] = self._receive

    def box(self, job: str) -> Mailbox:
        for old in list(self._boxes)[:-_REMEMBERED]:
            self._boxes.pop(old, None)
        return self._boxes.setdefault(job, Mailbox())

    async def _receive(self, comm: Any, job: str, sender: int) -> Status:
        box = self.box(job)
        try:
            while message := await comm.read():
                value = pickle.loads(message)
                if isinstance(value, BaseException):
                    box.fail(value)
                elif not box.closed:
                    box.inbox(sender).put(value)
        except Exception:
            box.fail(_gone(f"the worker of rank {sender}"))
        finally:
            comm.abort()
        return Status.dont_reply
