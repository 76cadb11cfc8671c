"""What each task did and how long its device took, as plain data."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, NamedTuple

from multigpu.backend.protocol import DType, Timer

HISTORY = 10_000
"""Tasks that a worker remembers. Its totals count every task."""
JOBS = 8
"""Operations whose progress a worker reports."""


class Work(NamedTuple):
    """What a task is planned to do: its step in the algorithm, its flops, the bytes it touches."""

    step: int | None = None
    flops: float = 0
    bytes: int = 0


NO_WORK = Work()


def flops_in(dtype: DType, real_flops: float) -> float:
    """A complex multiply-add is four real ones."""
    return real_flops * (4 if dtype.kind == "c" else 1)


class Label(NamedTuple):
    """What a task is part of."""

    operation: str
    job: str = ""
    """The caller's operation, to whose progress it adds."""
    plan: str = ""
    total: float = 0
    """The flops of a lazy job, which no caller announces."""

    @classmethod
    def lazy(cls, operation: str, total: float = 0) -> Label:
        return cls(operation, f"{operation} {total}", total=total)


class Curve(NamedTuple):
    """A solver's relative residuals so far, thinned out, and the one that it aims at."""

    iterations: list[int]
    residuals: list[float]
    target: float


class Recorder:
    """One worker's log. A task enters it once its device has finished, which may be after Dask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queued: list[tuple[Label, dict[str, Any], Timer]] = []
        self._tasks: deque[dict[str, Any]] = deque(maxlen=HISTORY)
        self._totals: dict[str, float] = {"tasks": 0, "flops": 0, "bytes": 0, "device_seconds": 0}
        self._jobs: dict[str, dict[str, Any]] = {}
        self.reports = 0

    def add(self, label: Label, task: str, started: float, work: Work, timer: Timer) -> None:
        record = {"operation": label.operation, "task": task, "started": started, **work._asdict()}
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
                record["spans"] = [span._asdict() for span in spans]
                self._tasks.append(record)
                for name in self._totals:
                    self._totals[name] += record.get(name, 1)
                self._credit(label, record)

    def report(self, label: Label, flops: float, curve: Curve | None) -> None:
        """From a loop that is still running, which has done `flops` since it last reported."""
        with self._lock:
            self.reports += 1
            self._totals["flops"] += flops
            job = self._job(label)
            job["flops"] += flops
            if curve:
                job["curve"] = tuple(curve)

    def _job(self, label: Label) -> dict[str, Any]:
        job = self._jobs.pop(label.job, None) or {"flops": 0.0, "plan": "", "panels": 0}
        self._jobs[label.job] = job
        if len(self._jobs) > JOBS:
            del self._jobs[next(iter(self._jobs))]
        return job

    def _credit(self, label: Label, record: dict[str, Any]) -> None:
        job = self._job(label)
        job["flops"] += record["flops"]
        if not label.plan:
            job["lazy"], job["total"] = label.operation, label.total
        elif record["task"] == "keep" and record["step"] is not None:
            before = job["panels"] if job["plan"] == label.plan else 0
            job["plan"], job["panels"] = label.plan, max(before, record["step"] + 1)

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
