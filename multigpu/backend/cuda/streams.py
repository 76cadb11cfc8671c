"""The order of work on one GPU: its lanes, their handles, and what they keep alive."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cuda.bindings import driver

from multigpu.backend.cuda.handles import Handles
from multigpu.backend.protocol import Event, Span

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
    """The first and the last event on each stream that a task used."""

    def __init__(self) -> None:
        self.origin: Any = None
        self.intervals: dict[str, tuple[Any, Any]] = {}

    def add(self, stream: str, start: Any, end: Any) -> None:
        self.intervals[stream] = self.intervals.get(stream, (start,))[0], end

    def spans(self) -> list[Span] | None:
        if not all(end.done for _, end in self.intervals.values()):
            return None
        return [
            Span(stream, *(cupy.cuda.get_elapsed_time(self.origin, event) / 1000 for event in pair))
            for stream, pair in self.intervals.items()
        ]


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
    def lane(self, index: int | None, *, after: Iterable[Event], uses: object) -> Iterator[Event]:
        self.open()
        self.tidy()
        number = 0 if index is None else 1 + index % UPDATE_LANES
        stream = self._streams[number]
        # The operands may still be in flight on the stream that made them.
        stream.wait_event(cupy.cuda.get_current_stream().record())
        for mark in after:
            if mark.event is not None:
                stream.wait_event(mark.event)
        start = stream.record(cupy.cuda.Event()) if self.timer else None
        end = Event()
        with stream:
            yield end
        end.event = stream.record(cupy.cuda.Event(disable_timing=not self.timer))
        if self.timer:
            self.timer.add(f"update {number}" if number else "panel", start, end.event)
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
