"""The order of work on one GPU: its streams, their handles, and their timers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, get_args

import cupy
from cuda.bindings import driver

from multigpu.backend.cuda.handles import Handles
from multigpu.backend.protocol import Event, Span, StreamName

_URGENT = "panel", "communication"
_WITH_HANDLES = "panel", "update 1", "update 2"
_HIGHEST_PRIORITY = -100  # The driver clamps it to the device's range.


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values that a driver call returned, or its error."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {result[0]!r}")
    return result[1:]


def urgent_stream() -> Any:
    return cupy.cuda.Stream(non_blocking=True, priority=_HIGHEST_PRIORITY)


def record() -> Event:
    return Event(cupy.cuda.get_current_stream().record())


def wait_for(event: Event) -> None:
    if event.handle is not None:
        cupy.cuda.get_current_stream().wait_event(event.handle)


class EventTimer:
    """Times the enclosed work on the current stream, from the moment that it was queued.

    That moment is an event on `clock`, a stream that is always idle.
    """

    def __init__(self, name: str, clock: Any) -> None:
        self._name, self._clock = name, clock
        self._events: list[Any] = []

    def __enter__(self) -> EventTimer:
        streams = self._clock, cupy.cuda.get_current_stream()
        self._events = [stream.record(cupy.cuda.Event()) for stream in streams]
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self._events.append(cupy.cuda.get_current_stream().record(cupy.cuda.Event()))

    def spans(self) -> list[Span] | None:
        if len(self._events) < 3 or not all(event.done for event in self._events):
            return None
        origin, *ends = self._events
        return [Span(self._name, *(cupy.cuda.get_elapsed_time(origin, e) / 1000 for e in ends))]


class Streams:
    """The named streams of a GPU. Work outside them runs on the caller's current stream."""

    def __init__(self) -> None:
        self.rough = False
        """Whether products in single precision may use TF32."""
        self._streams: dict[StreamName, Any] = {}
        self._names: dict[int, str] = {}
        self._clock: Any = None
        self._handles: dict[int | None, Handles] = {None: Handles()}

    def handle(self, library: str, *, exact: bool = False) -> int:
        """The library's handle for the current stream. With `exact` it never uses TF32."""
        stream, rough = cupy.cuda.get_current_stream().ptr, self.rough and not exact
        return self._handles.get(stream, self._handles[None]).get(library, stream, rough)

    def open(self) -> None:
        if not self._streams:
            self._clock = cupy.cuda.Stream(non_blocking=True)
            for name in get_args(StreamName):
                stream = urgent_stream() if name in _URGENT else cupy.cuda.Stream(non_blocking=True)
                self._streams[name], self._names[stream.ptr] = stream, name
                if name in _WITH_HANDLES:
                    self._handles[stream.ptr] = Handles()

    def make_handles(self) -> None:
        self.open()
        for stream, handles in self._handles.items():
            handles.make_all(stream or 0)

    @contextmanager
    def stream(
        self, name: StreamName, *, after: Iterable[Event] = (), keep: list[object] | None = None
    ) -> Iterator[Event]:
        self.open()
        outer, stream, end = cupy.cuda.get_current_stream(), self._streams[name], Event()
        allocate = cupy.cuda.get_allocator()

        def allocate_and_keep(size: int) -> Any:
            # A pool makes a stream wait for whichever other stream last freed the block that it
            # hands out. The outer stream is idle, so its blocks delay nobody.
            with outer:
                memory = allocate(size)
            stream.wait_event(outer.record())
            kept.append(memory)
            return memory

        kept = [] if keep is None else keep
        stream.wait_event(outer.record())  # The operands may still be in flight there.
        with (
            stream,
            nullcontext() if keep is None else cupy.cuda.using_allocator(allocate_and_keep),
        ):
            for event in after:
                wait_for(event)
            yield end
        end.handle = stream.record()

    def timer(self) -> EventTimer:
        self.open()
        return EventTimer(self._names.get(cupy.cuda.get_current_stream().ptr, "main"), self._clock)

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def close(self) -> None:
        """Destroy the handles. The streams stay: the pool remembers them for its free blocks."""
        self.synchronize()
        for handles in self._handles.values():
            handles.close()
