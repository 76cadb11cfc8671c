"""A client's array as workers on its host see it: they read and write it through shared slots."""

from __future__ import annotations

import json
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

from multigpu.backend import staging
from multigpu.backend.protocol import Array, Backend, DType, Host, is_column_major
from multigpu.backend.select import backend_of
from multigpu.errors import LOST_DATA, WorkerLostError
from multigpu.runtime.data import lending

_PATIENCE = 300
"""A worker waits so many seconds for one piece, which the client may have to read from a disk."""
_PACKED_BYTES = 2**28
"""An array that must be packed before it is written is packed in parts of about this size."""


class LoanEndedError(WorkerLostError):
    """A lost chunk cannot be made again, since the array that it came from is no longer lent."""

    def __init__(self, message: str = LOST_DATA) -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Loan:
    """A region of a lent host array. It is of no use once the client has called `end`."""

    address: str
    token: str
    region: tuple[range, ...]
    dtype: DType
    column_major: bool

    @classmethod
    def of(cls, x: Array) -> Loan:
        lender, token = lending.lender(), secrets.token_hex(16)
        lender.lent[token] = x
        region = tuple(map(range, x.shape))
        return cls(lender.address, token, region, x.dtype.newbyteorder("="), is_column_major(x))

    def end(self) -> None:
        del lending.lender().lent[self.token]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.region))

    @property
    def ndim(self) -> int:
        return len(self.region)

    def __getitem__(self, spans: tuple[slice, ...]) -> Loan:
        return replace(self, region=tuple(x[s] for x, s in zip(self.region, spans, strict=True)))

    def read(self, backend: Backend) -> Array:
        """Return a copy on the backend's device, in the memory order that the client has."""
        out = backend.xp.empty(self.shape, self.dtype, "F" if self.column_major else "C")
        with _link_to(self.address).copying(self, backend.host, to_slot=True) as link:
            staging.fill(backend.host, out.T if self.column_major else out, link.slots, link)
        return out

    def write(self, x: Array) -> None:
        """Copy an array of this shape and dtype into the client's, from wherever it is."""
        backend, rest = backend_of(x), (slice(None),) * (self.ndim - 1)
        x = backend.asarray(x)
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        step = max(1, len(x) if x.flags.c_contiguous else _PACKED_BYTES // row_bytes)
        for rows in (slice(top, top + step) for top in range(0, len(x), step)):
            part = replace(self[rows, *rest], column_major=False)
            with _link_to(self.address).copying(part, backend.host, to_slot=False) as link:
                staging.drain(backend.host, backend.xp.ascontiguousarray(x[rows]), link.slots, link)


@cache
def is_near(address: str) -> bool:
    """Whether this process can make slots, and a lender is on its host and has its user."""
    if lending.IS_POSSIBLE:
        with suppress(OSError), _new_slots(), _connected(address):
            return True
    return False


@contextmanager
def _new_slots() -> Iterator[int]:
    with open(os.memfd_create("multigpu-slots"), "rb", buffering=0) as file:
        os.fchmod(file.fileno(), 0o600)
        os.ftruncate(file.fileno(), staging.SLOTS * staging.SLOT_BYTES)
        yield file.fileno()


def _connected(address: str) -> socket.socket:
    peer = lending.new_socket()
    try:
        peer.settimeout(_PATIENCE)
        peer.connect(address)
        if not lending.is_own(peer):
            raise PermissionError("the client belongs to another user")
    except OSError:
        peer.close()
        raise
    return peer


class _Link:
    """This process's connection to one client, with the slots that only those two share."""

    def __init__(self, address: str) -> None:
        self._address, self._lock = address, threading.Lock()
        self._peer: socket.socket | None = None
        self._unpin: dict[Host, Callable[[], None]] = {}
        self.slots: Array = None
        self._used_at = 0.0

    @contextmanager
    def copying(self, loan: Loan, host: Host, *, to_slot: bool) -> Iterator[_Link]:
        """After any error the slots are dropped, since the client may still be writing to them."""
        with self._lock:
            try:
                self._used_at = time.monotonic()
                if not self._peer:
                    self._open()
                if host not in self._unpin:
                    self._unpin[host] = host.pin(self.slots)
                region = [(span.start, span.stop) for span in loan.region]
                self._about, self._done = (
                    (loan.token, region, loan.column_major, to_slot),
                    set[int](),
                )
                yield self
            except BaseException as error:
                self._close()
                if isinstance(error, ConnectionError | TimeoutError):
                    raise LoanEndedError from error
                raise

    def start(self, slot: int, span: slice) -> None:
        assert self._peer
        request = lending.Request(*self._about, slot, span.start, span.stop)
        self._peer.send(json.dumps(request, default=int).encode())

    def wait(self, slot: int) -> None:
        assert self._peer
        while slot not in self._done:
            if (answer := self._peer.recv(lending.MESSAGE_BYTES)) in (lending.RETURNED, b""):
                raise LoanEndedError
            if not answer.isdigit():
                raise RuntimeError(f"the client could not copy its array: {answer.decode()}")
            self._done.add(int(answer))
        self._done.remove(slot)

    def close_if_idle(self, seconds: float) -> None:
        if (
            self._peer
            and self._used_at <= time.monotonic() - seconds
            and self._lock.acquire(blocking=False)
        ):
            self._close()
            self._lock.release()

    def _open(self) -> None:
        self._peer = _connected(self._address)
        with _new_slots() as descriptor:
            self.slots = lending.slots_in(descriptor)
            socket.send_fds(self._peer, [b"!"], [descriptor])

    def _close(self) -> None:
        while self._unpin:
            self._unpin.popitem()[1]()
        if self._peer:
            self._peer.close()
        self._peer = self.slots = None


_links: dict[str, _Link] = {}


def _link_to(address: str) -> _Link:
    return _links.setdefault(address, _Link(address))


def close_links(idle_seconds: float = 0) -> None:
    """Free the slots that have been idle for so long. A link opens again when it is needed."""
    for link in list(_links.values()):
        link.close_if_idle(idle_seconds)


def shared_bytes() -> int:
    return sum(slots.nbytes for link in list(_links.values()) if (slots := link.slots) is not None)
