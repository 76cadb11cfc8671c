"""What each task did and how long its device took, as plain data."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from multigpu.backend.protocol import DType, Span, Timer

Function = TypeVar("Function", bound=Callable[..., Any])

HISTORY = 10_000
"""Tasks that a worker remembers. Its totals count every task."""
JOBS = 8
"""Operations whose progress a worker reports."""
_CURVE_POINTS = 100


class Work(NamedTuple):
    """What a task is planned to do: its step in the algorithm, its flops, the bytes it touches."""

    step: int | None = None
    flops: float = 0
    bytes: int = 0
    int8_flops: float = 0


NO_WORK = Work()


@dataclass
class _Running:
    work: Work


_running: ContextVar[_Running | None] = ContextVar("running task", default=None)


@contextmanager
def running(work: Work) -> Iterator[_Running]:
    """Yield a task's planned work, to which the task adds what it learns only as it runs."""
    token = _running.set(task := _Running(work))
    try:
        yield task
    finally:
        _running.reset(token)


def note_int8_share(share: float) -> None:
    """Say how much of the running task's arithmetic was done in integers."""
    if task := _running.get():
        task.work = task.work._replace(int8_flops=share * task.work.flops)


def flops_in(dtype: DType, real_flops: float) -> float:
    """A complex multiply-add is four real ones."""
    return real_flops * (4 if dtype.kind == "c" else 1)


class Label(NamedTuple):
    """What a task is part of."""

    operation: str
    job: str = ""
    """The caller's operation, to whose progress it adds."""
    plan: str = ""
    """Empty for a lazy task, which is part of no plan."""

    @classmethod
    def lazy(cls, operation: str) -> Label:
        return cls(operation)


class Curve(NamedTuple):
    """A solver's relative residuals so far, thinned out, and the one that it aims at."""

    iterations: list[int]
    residuals: list[float]
    target: float

    @classmethod
    def of(cls, residuals: Sequence[float], target: float) -> Curve:
        last = len(residuals) - 1
        at = [*range(0, last, last // _CURVE_POINTS + 1), last]
        return cls(at, [residuals[i] for i in at], target)


class Drawing(NamedTuple):
    """How far a factorization has come, and who holds which part of its matrix."""

    shape: tuple[int, int]
    edges: Sequence[int]
    """Of the block columns."""
    block: int
    """The height of the block rows."""
    workers: Sequence[Sequence[str]]
    """The address of the worker in each row and column of the grid."""
    lower: bool
    finished: int
    """How many panels are final."""

    @property
    def panels(self) -> int:
        return sum(edge < min(self.shape) for edge in self.edges)


def named(name: str) -> Callable[[Function], Function]:
    """State what traces and Dask's dashboard call a task. These names are public."""

    def decorate(function: Function) -> Function:
        vars(function)["task_name"] = name
        return function

    return decorate


def task_name(function: Callable[..., Any]) -> str:
    return vars(function)["task_name"]


class Recorder:
    """One worker's log. A task enters it once its device has finished, which may be after Dask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queued: list[tuple[Label, dict[str, Any], Timer]] = []
        self._tasks: deque[dict[str, Any]] = deque(maxlen=HISTORY)
        self._totals: dict[str, float] = {"tasks": 0, "flops": 0, "bytes": 0, "device_seconds": 0}
        self._jobs: dict[str, dict[str, Any]] = {}
        self._ends: dict[str, float] = {}
        self.reports = self.received = 0

    def add(
        self,
        label: Label,
        task: str,
        started: float,
        work: Work,
        timer: Timer,
        received: Mapping[str, int] | None = None,
    ) -> None:
        """`received` holds the bytes that the task took in from each other worker."""
        record = {"operation": label.operation, "task": task, "started": started, **work._asdict()}
        record["received"] = dict(received or {})
        with self._lock:
            self._queued.append((label, record, timer))

    def settle(self) -> None:
        with self._lock:
            waiting, self._queued = self._queued, []
            for label, record, timer in waiting:
                if (spans := timer.spans()) is None:
                    self._queued.append((label, record, timer))
                    continue
                record["device_seconds"] = max(s.end for s in spans) - min(s.start for s in spans)
                record["spans"] = [
                    self._in_turn(span, record["started"])._asdict() for span in spans
                ]
                self._tasks.append(record)
                for name in self._totals:
                    self._totals[name] += record.get(name, 1)
                if label.job:
                    self._job(label)["flops"] += record["flops"]

    def _in_turn(self, span: Span, started: float) -> Span:
        """Move a span after the last one of its stream, which it cannot have overlapped.

        A GPU that other processes share is late to note when a task was queued, so that the task
        seems early. Only on the main stream may tasks enclose each other.
        """
        if span.stream == "main":
            return span
        early = max(0, self._ends.get(span.stream, 0) - (started + span.start))
        self._ends[span.stream] = started + span.end + early
        return span._replace(start=span.start + early, end=span.end + early)

    def report(self, label: Label, flops: float, curve: Curve | None) -> None:
        """From a loop that is still running, which has done `flops` since it last reported."""
        with self._lock:
            self.reports += 1
            self._totals["flops"] += flops
            job = self._job(label)
            job["flops"] += flops
            if curve:
                job["curve"] = tuple(curve)

    def draw(self, label: Label, drawing: Drawing) -> None:
        with self._lock:
            self._job(label)["drawing"] = tuple(drawing)

    def _job(self, label: Label) -> dict[str, Any]:
        job = self._jobs.pop(label.job, None) or {"flops": 0.0}
        self._jobs[label.job] = job
        if len(self._jobs) > JOBS:
            del self._jobs[next(iter(self._jobs))]
        return job

    def progress(self) -> tuple[float, dict[str, dict[str, Any]]]:
        """All flops so far, and the latest jobs' own."""
        with self._lock:
            return float(self._totals["flops"]), {k: dict(job) for k, job in self._jobs.items()}

    def read(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        self.settle()
        with self._lock:
            return dict(self._totals), list(self._tasks)

    def is_idle(self) -> bool:
        return not self._queued
