"""The record of what one rank queues, and of where its host waits."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Point = dict[str, int]
"""A place in a stream's queue, as the last operation on each stream that it follows."""
Kind = Literal["kernel", "collective", "wait", "post", "take"]


class Operation(NamedTuple):
    kind: Kind
    """The host itself waits for the device, posts a message to a peer, or takes one from it."""
    host: float
    """The seconds that the host has worked since the previous operation."""
    stream: str = "main"
    after: tuple[int, ...] = ()
    """The earlier operations that must have ended, by their positions in the record."""
    name: str = ""
    detail: Any = None
    """A kernel's times, a collective's description, or a message's peer."""


class Trace:
    """The host's time between calls is this thread's processor time, multiplied by `pace`."""

    def __init__(self, pace: float, clock: Callable[[], float] = time.thread_time) -> None:
        self.operations: list[Operation] = []
        self.stream, self.points = "main", dict[str, Point]()
        self._pace, self._clock = pace, clock
        self._left, self._host = clock(), 0.0

    def spend(self, seconds: float) -> None:
        self._host += seconds

    def point(self) -> Point:
        return self.points.get(self.stream, {})

    def follow(self, point: Point) -> None:
        """Make the current stream wait for a point."""
        own = self.point()
        if later := {name: i for name, i in point.items() if i > own.get(name, -1)}:
            self.points[self.stream] = own | later

    def add(
        self, kind: Kind, name: str = "", detail: Any = None, after: Point | None = None
    ) -> None:
        """Kernels and collectives join the current stream, and the rest holds up the host."""
        now = self._clock()
        if kind in ("kernel", "collective"):
            after, self.points[self.stream] = self.point(), {self.stream: len(self.operations)}
        host, earlier = self._host + self._pace * (now - self._left), tuple((after or {}).values())
        self.operations.append(Operation(kind, host, self.stream, earlier, name, detail))
        self._left, self._host = now, 0.0
