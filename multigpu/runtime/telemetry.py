"""What each task did and how long its device took, as plain data."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, NamedTuple

from multigpu.backend.protocol import DType, Timer

HISTORY = 10_000
"""Tasks that a worker remembers. Its totals count every task."""


class Work(NamedTuple):
    """What a task is planned to do: its step in the algorithm, its flops, the bytes it touches."""

    step: int | None = None
    flops: float = 0
    bytes: int = 0


NO_WORK = Work()


def flops_in(dtype: DType, real_flops: float) -> float:
    """A complex multiply-add is four real ones."""
    return real_flops * (4 if dtype.kind == "c" else 1)


class Recorder:
    """One worker's log. A task enters it once its device has finished, which may be after Dask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queued: list[tuple[dict[str, Any], Timer]] = []
        self._tasks: deque[dict[str, Any]] = deque(maxlen=HISTORY)
        self._totals: dict[str, float] = {"tasks": 0, "flops": 0, "bytes": 0, "device_seconds": 0}

    def add(self, operation: str, task: str, started: float, work: Work, timer: Timer) -> None:
        record = {"operation": operation, "task": task, "started": started, **work._asdict()}
        with self._lock:
            self._queued.append((record, timer))

    def settle(self) -> None:
        with self._lock:
            timed = [(record, timer, timer.seconds()) for record, timer in self._queued]
            self._queued = [(record, timer) for record, timer, seconds in timed if seconds is None]
            for record, _, seconds in timed:
                if seconds is not None:
                    record["device_seconds"] = seconds
                    self._tasks.append(record)
                    for name in self._totals:
                        self._totals[name] += record.get(name, 1)

    def read(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        self.settle()
        with self._lock:
            return dict(self._totals), list(self._tasks)
