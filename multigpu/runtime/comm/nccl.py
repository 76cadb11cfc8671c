"""Collectives by NCCL, on one stream and in one order, while a second thread watches over them."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import to_host
from multigpu.errors import WorkerLostError, is_agreed
from multigpu.runtime.comm.communicator import Lender, Members
from multigpu.runtime.comm.mailbox import POLL_SECONDS
from multigpu.runtime.comm.messages import MessageTransport
from multigpu.runtime.data import payload
from multigpu.runtime.monitoring.progress import Progress

if TYPE_CHECKING:
    from multigpu.backend.cuda.nccl import Connection

_KEPT = 6
_kept: dict[tuple[bool, tuple[str, ...]], Connection] = {}
"""The latest connections, by their kind and their workers. Each takes seconds to make."""
_EXPLANATION_SECONDS = 0.2
_LIBRARY_SECONDS = 3
"""A library gets so long to return by itself, once its run has failed."""


def disconnect() -> None:
    _abort([_kept.pop(key) for key in list(_kept)])


def _abort(connections: Iterable[Connection]) -> None:
    """All at once: one's abort waits for its kernels, which may be queued behind another's."""
    threads = [threading.Thread(target=each.abort, daemon=True) for each in connections]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class NcclTransport:
    """The handshakes by which the ranks connect go by `messages`."""

    queues = True

    def __init__(
        self,
        backend: Backend,
        addresses: Sequence[str],
        rank: int,
        messages: MessageTransport,
        progress: Progress,
    ) -> None:
        self._backend, self._addresses, self._rank = backend, addresses, rank
        self._messages, self._progress = messages, progress
        self._world = tuple(range(len(addresses)))
        self._connections: dict[Members, Connection] = {}
        self._failures: list[Exception] = []
        self._lent: list[Connection] = []
        self._lent_until = 0.0
        """Until then the ranks stay together for a library, unless one of them is lost."""
        self._outside_library = threading.Event()
        self._outside_library.set()

    @contextmanager
    def joined(self, tell_peers: Callable[[BaseException], None]) -> Iterator[None]:
        """Any error that the ranks have not agreed on ends the kernels that wait for a peer."""
        over = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(over,), daemon=True)
        watcher.start()
        try:
            self.connect([self._world])
            yield
            self._backend.synchronize()
            self._raise_if_aborted()
        except BaseException as error:
            if is_agreed(error) and not self._failures:
                raise
            cause = self._cause(error)
            tell_peers(cause)  # They should hear this before they see the connections break.
            _abort([*self._connections.values(), *self._lent])
            raise cause from None
        finally:
            over.set()
            watcher.join()
            self._failures.clear()

    def _cause(self, error: BaseException) -> BaseException:
        """A peer's own error, if there is one, explains whatever NCCL has noticed."""
        error = next(iter(self._failures), error)
        if isinstance(error, WorkerLostError):
            time.sleep(_EXPLANATION_SECONDS)
            try:
                self._progress.check()
            except Exception as explanation:
                return explanation
        return error

    def _watch(self, over: threading.Event) -> None:
        """The task's own thread may be stuck behind a kernel that waits for a dead peer."""
        try:
            while not over.wait(POLL_SECONDS):
                if time.monotonic() < self._lent_until and not self._messages.has_lost_a_peer:
                    self._progress.keep_alive()
                    continue
                self._progress.check()
                for connection in list(self._connections.values()):
                    connection.is_busy()
        except Exception as error:
            if not self._outside_library.wait(_LIBRARY_SECONDS):
                # After an abort the library goes on with freed memory, and could spoil any array.
                logging.getLogger("multigpu").critical(
                    "a worker stops, since it waits inside cuSOLVERMp: %s", error
                )
                os._exit(1)
            self._failures.append(error)
            _abort([*self._connections.values(), *self._lent])

    def _raise_if_aborted(self) -> None:
        """Kernels that were cut short have left meaningless data."""
        if self._failures:
            raise self._failures[0]

    def connect(self, groups: Sequence[Members]) -> None:
        for members, connection in zip(groups, self._made(groups, blocking=False), strict=True):
            self._connections[members] = connection
            self._raise_if_aborted()  # The watcher may have left before this one was added.
            connection.settle()
        _abort([_kept.pop(key) for key in list(_kept)[:-_KEPT]])

    def _made(self, groups: Sequence[Members], *, blocking: bool) -> Iterator[Connection]:
        """Yield a connection for each group in turn: the kept one, if all its members have that."""
        from multigpu.backend.cuda import nccl

        keys = [(blocking, tuple(self._addresses[rank] for rank in members)) for members in groups]
        found = [_kept.pop(key, None) for key in keys]
        _kept.update({key: each for key, each in zip(keys, found, strict=True) if each})
        own = [None if not each or each.aborted else each.name for each in found]
        names = self._messages.allgather_objects(self._world, own)
        for i, (members, key) in enumerate(zip(groups, keys, strict=True)):
            if not (own[i] and all(names[rank][i] == own[i] for rank in members)):
                _abort([_kept.pop(key)] if key in _kept else [])
                place = members.index(self._rank)
                offer = None if place else nccl.unique_id()
                name = self._messages.allgather_objects(members, offer)[0]
                _kept[key] = nccl.Connection(name, place, len(members), blocking=blocking)
            yield _kept[key]

    def lending(self) -> Lender:
        return self._lending

    @contextmanager
    def _lending(self, seconds: float) -> Iterator[Connection]:
        self._backend.synchronize()  # Two connections' kernels must not wait for each other.
        self._lent[:] = self._made([self._world], blocking=True)
        self._lent_until = time.monotonic() + seconds
        # Between these two meetings, no rank leaves unless it has failed.
        self.allreduce(self._world, np.zeros(1), largest=False)
        self._outside_library.clear()
        try:
            yield self._lent[0]
        finally:
            self._outside_library.set()
        self.allreduce(self._world, np.zeros(1), largest=False)
        self._lent_until = 0
        self._lent.clear()

    @contextmanager
    def _queued(self, members: Members, received: int) -> Iterator[Connection]:
        with self._backend.stream("communication") as end:
            yield self._connections[members]
        self._backend.wait_for(end)
        payload.received["nccl"] += received

    @contextmanager
    def _on_device(self, x: Array) -> Iterator[Array]:
        """A host array is copied there, and back once the collective has finished."""
        staged = self._backend.asarray(x)
        yield staged
        if isinstance(x, np.ndarray):
            x[...] = to_host(staged)
            self._raise_if_aborted()
            self._progress.advance()

    def broadcast(self, members: Members, x: Array, root: int) -> None:
        received = x.nbytes * (members[root] != self._rank)
        with self._on_device(x) as staged, self._queued(members, received) as connection:
            connection.broadcast(staged, root)

    def allreduce(self, members: Members, x: Array, largest: bool) -> None:
        with self._on_device(x) as staged, self._queued(members, x.nbytes) as connection:
            connection.allreduce(staged, largest=largest)

    def allgather(self, members: Members, x: Array, out: Array) -> None:
        own, received = self._backend.asarray(x), out.nbytes - x.nbytes
        with self._on_device(out) as staged, self._queued(members, received) as connection:
            connection.allgather(own, staged)

    def exchange(
        self, members: Members, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> None:
        if any(isinstance(x, np.ndarray) for x in (*sends.values(), *receives.values())):
            self._messages.exchange(members, sends, receives)
            return
        with self._queued(members, sum(x.nbytes for x in receives.values())) as connection:
            connection.exchange(sends, receives)
