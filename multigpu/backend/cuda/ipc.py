"""Device-to-device copies between the workers of one host, by CUDA IPC.

The sender issues a ticket for an array and keeps the array alive; the receiver redeems the ticket
for a copy. Tickets name blocks of the sender's pool, which are never freed, so each is opened once.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection
from typing import NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

from multigpu.backend.cuda import matrices
from multigpu.backend.cuda.streams import checked, urgent_stream
from multigpu.backend.protocol import Array


class Ticket(NamedTuple):
    issuer: str
    handle: bytes
    block_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Ipc:
    def __init__(self, *, shareable: bool) -> None:
        self.identity = uuid.uuid4().hex
        self._shareable = shareable
        self._opened: dict[tuple[str, bytes], int] = {}
        self._lock = threading.Lock()
        self._stream = urgent_stream()
        self._probe = cupy.asarray(_probe_of(self.identity))

    def issue(self, array: Array) -> Ticket | None:
        """A ticket for `array`, or None if it is not in the pool."""
        if not (self._shareable and array.size):
            return None
        if not isinstance(array.data.mem, cupy.cuda.UnownedMemory):
            return None
        cupy.cuda.runtime.setDevice(array.device.id)  # binds the context to this thread
        base, size = checked(driver.cuMemGetAddressRange(array.data.ptr))
        handle = cupy.cuda.runtime.ipcGetMemHandle(int(base))
        layout = array.shape, array.strides, array.dtype.str
        return Ticket(self.identity, handle, int(size), array.data.ptr - int(base), *layout)

    def redeem(self, ticket: Ticket) -> Array:
        """A private copy, which is complete on return."""
        with self._lock:
            key = ticket.issuer, ticket.handle
            if key not in self._opened:
                self._opened[key] = cupy.cuda.runtime.ipcOpenMemHandle(ticket.handle)
            device = cupy.cuda.runtime.getDevice()
            block = cupy.cuda.UnownedMemory(self._opened[key], ticket.block_bytes, self, device)
            pointer = cupy.cuda.MemoryPointer(block, ticket.offset)
            theirs = cupy.ndarray(ticket.shape, ticket.dtype, pointer, ticket.strides)

            as_matrix = theirs.ndim == 2 and theirs.dtype.char in "fdFD"
            if as_matrix and not theirs.flags.c_contiguous:
                ours = matrices.empty(len(theirs), theirs.shape[1], theirs.dtype)
            else:
                ours, as_matrix = cupy.empty(theirs.shape, theirs.dtype), False
            self._stream.wait_event(cupy.cuda.get_current_stream().record())
            with self._stream:
                if as_matrix:
                    matrices.copy(theirs, out=ours)
                else:
                    ours[...] = theirs
            self._stream.synchronize()
            return ours

    def probe(self) -> Ticket | None:
        """A ticket for a buffer whose contents `can_read` knows."""
        cupy.cuda.get_current_stream().synchronize()
        return self.issue(self._probe)

    def can_read(self, probe: Ticket) -> bool:
        try:
            return np.array_equal(self.redeem(probe).get(), _probe_of(probe.issuer))
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    def keep_only(self, issuers: Collection[str]) -> None:
        """Close the blocks of departed workers, whose memory the driver holds until then."""
        with self._lock:
            for key in [key for key in self._opened if key[0] not in issuers]:
                cupy.cuda.runtime.ipcCloseMemHandle(self._opened.pop(key))


def _probe_of(identity: str) -> Array:
    return np.frombuffer(identity.encode(), np.uint8)
