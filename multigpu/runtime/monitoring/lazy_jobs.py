"""The scheduler's account of lazy work, which no caller announces.

A job begins with a graph that holds tasks of ours, and ends when the last result that its client
asked for is made, fails or is given up. Optimizing a graph renames its tasks and drops their
annotations, so ours are recognized by the `Label` among their arguments.
"""

from __future__ import annotations

import itertools
import time
import uuid
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

from multigpu.runtime import dask_compat
from multigpu.runtime.monitoring.telemetry import Label, Work

_REPORTED = 8
"""The most jobs that are reported as running, and the most as ended."""


@dataclass(eq=False)
class _Job:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    state: str = "running"
    error: str = ""
    operation: str = ""
    """The id of the caller's operation that submitted the graph, if one did."""
    names: set[str] = field(default_factory=set)
    wanted: set[object] = field(default_factory=set)
    """The keys of the results that the client still waits for."""
    left: dict[object, float] = field(default_factory=dict)
    """The flops of each of our tasks that has not finished."""
    tasks: int = 0
    flops: float = 0
    finished_tasks: int = 0
    finished_flops: float = 0

    def report(self, now: float) -> dict[str, Any]:
        weighted, end = self.flops > 0, self.ended or now
        return {
            "id": self.id,
            "name": ", ".join(sorted(self.names)),
            "operation": self.operation,
            "state": self.state,
            "error": self.error,
            "seconds": end - self.started,
            "ago": now - end,
            "flops": self.finished_flops,
            "share": self.finished_flops / self.flops
            if weighted
            else self.finished_tasks / self.tasks,
        }


class LazyJobs:
    """One client's jobs. A graph that needs a running job's tasks becomes part of that job."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._running: dict[str, _Job] = {}
        self._ended: deque[_Job] = deque(maxlen=_REPORTED)
        self._owners: dict[object, _Job] = {}
        """The job of each key that is wanted or left."""

    def add_graph(self, keys: Collection[object], operation: str) -> None:
        needed = dask_compat.tasks_needed(self._scheduler, keys)
        new = {key: task for key, task in needed.items() if key not in self._owners}
        job = next((self._owners[key] for key in needed if key not in new), None) or _Job()
        for key, task in new.items():
            names, flops = _lazy_work(task)
            if names:
                job.names |= names
                job.left[key], self._owners[key] = flops, job
                job.tasks, job.flops = job.tasks + 1, job.flops + flops
        if not job.tasks:
            return
        for key in keys:
            if key in needed:
                self._owners.setdefault(key, job).wanted.add(key)
        job.operation = operation or job.operation
        self._running[job.id] = job

    def transition(self, key: object, state: str) -> None:
        if not (job := self._owners.get(key)):
            return
        if state == "memory" and key in job.left:
            job.finished_tasks += 1
            job.finished_flops += job.left.pop(key)
        elif state == "erred":
            job.error = job.error or dask_compat.error_text(self._scheduler, key)
        elif state != "memory" and not dask_compat.is_given_up(self._scheduler, key):
            return
        del self._owners[key]
        job.left.pop(key, None)
        job.wanted.discard(key)
        if not job.wanted:
            self._end(job, "failed" if job.error else "done" if state == "memory" else "cancelled")

    def _end(self, job: _Job, state: str) -> None:
        job.state, job.ended = state, time.monotonic()
        while job.left:
            del self._owners[job.left.popitem()[0]]
        self._ended.append(self._running.pop(job.id))

    def wanted(self) -> list[object]:
        return [key for job in self._running.values() for key in job.wanted]

    def report(self) -> list[dict[str, Any]]:
        now, running = time.monotonic(), itertools.islice(self._running.values(), _REPORTED)
        return [job.report(now) for job in (*self._ended, *running)]


def _lazy_work(task: object) -> tuple[set[str], float]:
    """Return the names of the lazy operations that are fused in a task, and their flops."""
    names, flops = set(), 0.0
    for argument in dask_compat.arguments_of(task):
        if isinstance(argument, Label):
            if argument.plan:
                break
            names.add(argument.operation)
        elif isinstance(argument, Work):
            flops += argument.flops
    return names, flops
