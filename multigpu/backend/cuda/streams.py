"""The order of work on one GPU: its lanes, their handles, and what they keep alive."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cuda.bindings import driver

from multigpu.backend.cuda.handles import Handles
from multigpu.backend.protocol import Mark

UPDATE_LANES = 2
"""With two, one column's small kernels and last partial wave overlap the next column's product."""

_HIGHEST_PRIORITY = -100  # the driver clamps it to the device's range


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values that a driver call returned, or its error."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {result[0]!r}")
    return result[1:]


def urgent_stream() -> Any:
    return cupy.cuda.Stream(non_blocking=True, priority=_HIGHEST_PRIORITY)


class EventTimer:
    """The time from the first event of any interval to the last."""

    def __init__(self) -> None:
        self.intervals: list[tuple[Any, Any]] = []

    def seconds(self) -> float | None:
        if not all(end.done for _, end in self.intervals):
            return None
        origin = self.intervals[0][0]
        starts, ends = (
            [cupy.cuda.get_elapsed_time(origin, event) for event in events]
            for events in zip(*self.intervals, strict=True)
        )
        return (max(ends) - min(starts)) / 1000


class Lanes:
    """Side streams for a factorization. Everything else runs on the caller's current stream."""

    def __init__(self) -> None:
        self.timer: EventTimer | None = None
        self._streams: list[Any] = []
        self._handles: dict[int | None, Handles] = {None: Handles()}
        self._in_flight: list[tuple[Any, object]] = []
        self._in_flight_lock = threading.Lock()

    def handle(self, library: str) -> int:
        """The handle for the current stream."""
        stream = cupy.cuda.get_current_stream().ptr
        return self._handles.get(stream, self._handles[None]).get(library, stream)

    def open(self) -> None:
        if not self._streams:
            updates = [cupy.cuda.Stream(non_blocking=True) for _ in range(UPDATE_LANES)]
            self._streams = [urgent_stream(), *updates]
            self._handles.update({stream.ptr: Handles() for stream in self._streams})

    def make_handles(self) -> None:
        self.open()
        for stream, handles in self._handles.items():
            handles.make_all(stream or 0)

    @contextmanager
    def lane(self, index: int | None, *, after: Iterable[Mark], uses: object) -> Iterator[Mark]:
        self.open()
        self.tidy()
        stream = self._streams[0 if index is None else 1 + index % (len(self._streams) - 1)]
        # The operands may still be in flight on the stream that made them.
        stream.wait_event(cupy.cuda.get_current_stream().record())
        for mark in after:
            if mark.event is not None:
                stream.wait_event(mark.event)
        start = stream.record(cupy.cuda.Event()) if self.timer else None
        end = Mark()
        with stream:
            yield end
        end.event = stream.record(cupy.cuda.Event(disable_timing=not self.timer))
        if self.timer:
            self.timer.intervals.append((start, end.event))
        # A pool hands a freed buffer out again at once, whatever another stream is doing with it.
        with self._in_flight_lock:
            self._in_flight.append((end.event, uses))

    def tidy(self) -> None:
        if self._in_flight:
            with self._in_flight_lock:
                self._in_flight = [entry for entry in self._in_flight if not entry[0].done]

    def drain(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        self.tidy()

    def close(self) -> None:
        """Destroy the handles. The streams stay: the pool remembers them for its free blocks."""
        self.drain()
        for handles in self._handles.values():
            handles.close()
