"""The client's side of a loan: it copies between its arrays and the slots of workers on its host.

The socket has no name in the file system and the slots have none at all, so a killed process leaves
nothing behind. Each end refuses a peer that belongs to another user.
"""

from __future__ import annotations

import json
import mmap
import os
import secrets
import socket
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from multigpu.backend import staging
from multigpu.backend.protocol import Array

IS_POSSIBLE = hasattr(os, "memfd_create") and hasattr(socket, "SO_PEERCRED")
MESSAGE_BYTES = 2**13
RETURNED = b"returned"
"""The answer for an array that is no longer lent. Otherwise it is the slot's number or an error."""

_CREDENTIALS = struct.Struct("iII")


class Request(NamedTuple):
    """A run of the entries of a region, counted in C order, on its way to or from a slot."""

    token: str
    region: list[tuple[int, int]]
    transposed: bool
    to_slot: bool
    slot: int
    start: int
    stop: int


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def is_own(peer: socket.socket) -> bool:
    """Whether the other end belongs to this process's user, as the kernel tells."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def slots_in(descriptor: int) -> Array:
    memory = mmap.mmap(descriptor, staging.SLOTS * staging.SLOT_BYTES)
    return np.frombuffer(memory, np.uint8).reshape(staging.SLOTS, -1)


class Lender:
    """It answers for the arrays in `lent`, in threads of its own."""

    def __init__(self) -> None:
        self.address = f"\0multigpu-{secrets.token_hex(16)}"
        self.lent: dict[str, Array] = {}
        self._listener = new_socket()
        self._listener.settimeout(None)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="multigpu-lender", daemon=True).start()

    def _accept(self) -> None:
        while True:
            peer = self._listener.accept()[0]
            threading.Thread(target=self._serve, args=[peer], daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        with peer, suppress(OSError):  # A worker may die at any time.
            peer.settimeout(None)
            if not (is_own(peer) and (descriptors := socket.recv_fds(peer, 1, 1)[1])):
                return
            with open(descriptors[0], "rb", buffering=0) as file:
                slots = slots_in(file.fileno())
            while message := peer.recv(MESSAGE_BYTES):
                copy = staging.threads().submit(self._copy, Request(*json.loads(message)), slots)
                copy.add_done_callback(partial(_answer, peer))

    def _copy(self, request: Request, slots: Array) -> bytes:
        if (x := self.lent.get(request.token)) is None:
            return RETURNED
        x, span = x[(*(slice(*ends) for ends in request.region), ...)], slice(*request[-2:])
        x = x.T if request.transposed else x
        staging.copy_piece(x, span, slots[request.slot], to_slot=request.to_slot)
        return b"%d" % request.slot


def _answer(peer: socket.socket, copy: Future[bytes]) -> None:
    with suppress(OSError):
        peer.send(repr(error).encode() if (error := copy.exception()) else copy.result())


@cache
def lender() -> Lender:
    return Lender()


os.register_at_fork(after_in_child=lender.cache_clear)
