"""Copies between a device and ordinary host memory, through a ring of slots that it can reach.

One thread moves a fraction of what the bus does, so several fill or empty the slots, while the
device copies the others. Those threads may belong to another process, which shares the slots.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Protocol

import numpy as np

from multigpu.backend.protocol import Array, Event, Host

SLOTS, SLOT_BYTES = 8, 2**23
_LEAST_PIECE_BYTES = 2**20
_MOST_THREADS = 32


class Copiers(Protocol):
    """The threads that copy between a host array and the slots."""

    def start(self, slot: int, span: slice) -> None:
        """Start on a run of the array's entries, counted in C order."""

    def wait(self, slot: int) -> None: ...


@cache
def threads() -> ThreadPoolExecutor:
    count = min(_MOST_THREADS, os.cpu_count() or 1)
    return ThreadPoolExecutor(count, thread_name_prefix="multigpu-copy")


os.register_at_fork(after_in_child=threads.cache_clear)


def piece_bytes(nbytes: int) -> int:
    """Return how much of each slot a copy uses, so that a short one has all the threads too."""
    return min(SLOT_BYTES, max(_LEAST_PIECE_BYTES, 1 << (nbytes // SLOTS).bit_length()))


def copy_piece(x: Array, span: slice, slot: Array, *, to_slot: bool) -> None:
    """Copy a run of the entries of `x`, which may have any strides, to a slot's bytes or back."""
    dtype, start = x.dtype.newbyteorder("="), 0
    for part in _parts(x, span.start, span.stop):
        staged = slot[start : (start := start + part.nbytes)].view(dtype).reshape(part.shape)
        np.copyto(*((staged, part) if to_slot else (part, staged)))


def _parts(x: Array, start: int, stop: int) -> Iterator[Array]:
    """Yield views that make up a run of entries: whole rows, and parts of the two at its ends."""
    if x.ndim <= 1 or x.flags.c_contiguous:
        yield x.reshape(-1)[start:stop]
        return
    length = x.size // len(x)
    while start < stop:
        row, within = divmod(start, length)
        if not within and (rows := (stop - start) // length):
            yield x[row : row + rows]
            start += rows * length
        else:
            yield from _parts(x[row], within, min(length, stop - row * length))
            start = (row + 1) * length


class LocalCopiers:
    """This process's threads. `slots` has a row of bytes for each slot."""

    def __init__(self, x: Array, slots: Array, *, to_slot: bool) -> None:
        self._x, self._slots, self._to_slot = x, slots, to_slot
        self._started: dict[int, Future[None]] = {}

    def start(self, slot: int, span: slice) -> None:
        arguments = self._x, span, self._slots[slot]
        self._started[slot] = threads().submit(copy_piece, *arguments, to_slot=self._to_slot)

    def wait(self, slot: int) -> None:
        self._started.pop(slot).result()


def fill(host: Host, out: Array, slots: Array, copiers: Copiers) -> None:
    """Fill a C-contiguous device array with what the copiers put into the slots."""
    out, spans, previous = out.reshape(-1), _spans(out), Event()
    for i, span in enumerate(spans[:SLOTS]):
        copiers.start(i, span)
    for i, span in enumerate(spans):
        copiers.wait(i % SLOTS)
        sent = host.copy(_staged(slots, i, out[span]), out=out[span])
        previous.wait()  # The bus is busy with this piece while the last one's slot is refilled.
        if 0 < i <= len(spans) - SLOTS:
            copiers.start((i - 1) % SLOTS, spans[i - 1 + SLOTS])
        previous = sent
    previous.wait()


def drain(host: Host, x: Array, slots: Array, copiers: Copiers) -> None:
    """Pass a C-contiguous device array to the copiers, and wait until they have all of it."""
    x, spans = x.reshape(-1), _spans(x)
    for i, span in enumerate(spans):
        if i >= SLOTS:
            copiers.wait(i % SLOTS)
        host.copy(x[span], out=_staged(slots, i, x[span])).wait()
        copiers.start(i % SLOTS, span)
    for slot in range(min(SLOTS, len(spans))):
        copiers.wait(slot)


def _spans(x: Array) -> list[slice]:
    step = piece_bytes(x.nbytes) // x.itemsize
    return [slice(start, min(start + step, x.size)) for start in range(0, x.size, step)]


def _staged(slots: Array, piece: int, like: Array) -> Array:
    return slots[piece % SLOTS, : like.nbytes].view(like.dtype)
