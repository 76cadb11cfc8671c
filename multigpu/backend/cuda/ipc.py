"""Device-to-device copies between the workers of one host, by CUDA IPC.

The sender issues a ticket for an array and keeps the array alive; the receiver redeems the ticket
for a copy. A ticket names a block of the sender's pool. CUDA forbids freeing a block that another
process has open, so the receiver keeps it open only if that pool never frees its blocks.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import cupy
import numpy as np
from cuda.bindings import driver

from multigpu.backend.cuda import matrices
from multigpu.backend.cuda.streams import checked, urgent_stream
from multigpu.backend.protocol import Array


class Shareable(Enum):
    """For how long another process may keep one of an allocator's blocks open."""

    NEVER = auto()
    WHILE_ALLOCATED = auto()
    ALWAYS = auto()


class Ticket(NamedTuple):
    issuer: str
    bus: str
    """The PCI bus id of the GPU that holds the array."""
    lasting: bool
    """Whether the block exists for as long as its issuer does."""
    handle: bytes
    block_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Ipc:
    def __init__(self, *, shareable: Shareable) -> None:
        self.identity = uuid.uuid4().hex
        self.failed_issuers: set[str] = set()
        """The issuers of tickets that could not be redeemed."""
        self._shareable, self._bus = shareable, cupy.cuda.Device().pci_bus_id
        self._opened: dict[tuple[str, bytes], int] = {}
        self._lock = threading.Lock()
        self._stream = urgent_stream()
        self._probe = cupy.asarray(_probe_of(self.identity))

    def issue(self, array: Array) -> Ticket | None:
        """Return a ticket for `array`, or None if it is not in a pool that can be shared."""
        if self._shareable is Shareable.NEVER or not array.size:
            return None
        if not isinstance(array.data.mem, cupy.cuda.UnownedMemory):
            return None
        cupy.cuda.runtime.setDevice(array.device.id)  # This binds the context to the thread.
        base, size = checked(driver.cuMemGetAddressRange(array.data.ptr))
        handle = cupy.cuda.runtime.ipcGetMemHandle(int(base))
        layout = array.shape, array.strides, array.dtype.str
        origin = self.identity, self._bus, self._shareable is Shareable.ALWAYS
        return Ticket(*origin, handle, int(size), array.data.ptr - int(base), *layout)

    def redeem(self, ticket: Ticket, out: Array = None) -> Array:
        """Return a private copy of a ticket's array, which is complete on return."""
        try:
            return self._copy(ticket, out)
        except cupy.cuda.runtime.CUDARuntimeError:
            self.failed_issuers.add(ticket.issuer)
            raise

    @contextmanager
    def _opening(self, ticket: Ticket) -> Iterator[int]:
        """Yield the address of the ticket's block in this process."""
        key = ticket.issuer, ticket.handle
        if key not in self._opened:
            self._opened[key] = cupy.cuda.runtime.ipcOpenMemHandle(ticket.handle)
        try:
            yield self._opened[key]
        finally:
            if not ticket.lasting:
                cupy.cuda.runtime.ipcCloseMemHandle(self._opened.pop(key))

    def _copy(self, ticket: Ticket, out: Array = None) -> Array:
        with self._lock, self._opening(ticket) as address:
            device = cupy.cuda.runtime.getDevice()
            block = cupy.cuda.UnownedMemory(address, ticket.block_bytes, self, device)
            pointer = cupy.cuda.MemoryPointer(block, ticket.offset)
            theirs = cupy.ndarray(ticket.shape, ticket.dtype, pointer, ticket.strides)
            if out is not None:
                out[...] = theirs
                cupy.cuda.get_current_stream().synchronize()
                return out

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
        """Return a ticket for a buffer whose contents `can_read` knows."""
        cupy.cuda.get_current_stream().synchronize()
        # A strided array is read by a kernel, which needs peer access where a memcpy does not.
        return self.issue(self._probe[::2])

    def can_read(self, probe: Ticket) -> bool:
        try:
            # Ask first, since a kernel that reads without peer access breaks the whole context.
            if not self._has_access_to(probe.bus):
                return False
            return np.array_equal(self._copy(probe).get(), _probe_of(probe.issuer)[::2])
        except cupy.cuda.runtime.CUDARuntimeError:
            return False

    def _has_access_to(self, bus: str) -> bool:
        """Raises `CUDARuntimeError` if that GPU is not visible to this process."""
        runtime = cupy.cuda.runtime
        return bus == self._bus or bool(
            runtime.deviceCanAccessPeer(runtime.getDevice(), runtime.deviceGetByPCIBusId(bus))
        )

    def keep_only(self, issuers: Collection[str]) -> None:
        """Close the blocks of departed workers, whose memory the driver holds until then."""
        with self._lock:
            self.failed_issuers.intersection_update(issuers)
            for key in [key for key in self._opened if key[0] not in issuers]:
                cupy.cuda.runtime.ipcCloseMemHandle(self._opened.pop(key))


def _probe_of(identity: str) -> Array:
    return np.frombuffer(identity.encode(), np.uint8)
