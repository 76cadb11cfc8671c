"""The scheduler's part in never hanging: it settles tasks whose worker has gone."""

from __future__ import annotations

import pickle
import time
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from multigpu.errors import WorkerLostError
from multigpu.runtime.execution.gang_lock import GangLock
from multigpu.runtime.monitoring.metrics import METRIC

ANNOTATION = "multigpu"
FIXED = "fixed"
"""A task that means nothing without its worker's state. It fails when that worker goes."""
MOVABLE = "movable"
"""A task that only prefers its workers. It runs elsewhere when they go."""


class Supervisor(SchedulerPlugin):
    """Dask lets a task wait for ever for the worker that it is pinned to."""

    name = "multigpu"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.finished, self.gang_lock = 0, GangLock()

    def transition(self, key: object, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish in ("memory", "erred"):
            self.finished += 1
        elif finish == "no-worker":
            self._scheduler.loop.add_callback(self._settle, key)
        elif finish == "waiting" and self._blame(key):
            self._scheduler.loop.add_callback(self._pass_on_failure, key)

    def _blame(self, key: object) -> Any:
        task = self._scheduler.tasks.get(key)
        inputs = task.dependencies if task and task.state == "waiting" else ()
        return next((other.exception_blame for other in inputs if other.state == "erred"), None)

    def _pass_on_failure(self, key: object) -> None:
        """Dask also lets a lost result wait for ever for an input that had failed before."""
        if blame := self._blame(key):
            self._scheduler.tasks[key].exception_blame = blame
            self._scheduler.transitions({key: "erred"}, f"multigpu-input-failed-{time.time()}")

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for task in list(scheduler.unrunnable):  # those that were waiting for it to unpause
            self._settle(task.key)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.gang_lock.end_all_of(client)

    def _settle(self, key: object) -> None:
        scheduler = self._scheduler
        task = scheduler.tasks.get(key)
        if task is None or task.state != "no-worker" or not _pin(task):
            return
        wanted = task.worker_restrictions
        if not wanted or any(address in scheduler.workers for address in wanted):
            return
        stimulus = f"multigpu-worker-lost-{time.time()}"
        if _pin(task) == MOVABLE:
            task.worker_restrictions = None
            scheduler.transitions({key: "processing"}, stimulus)
            return
        error = WorkerLostError(
            f"worker {', '.join(wanted)} has gone, and its part of this result with it; "
            "run the operation again"
        )
        following = scheduler.transition(
            key, "erred", exception=pickle.dumps(error), cause=key, stimulus_id=stimulus
        )
        scheduler.transitions(following, stimulus)


def _pin(task: Any) -> str | None:
    return (task.annotations or {}).get(ANNOTATION)


async def acquire_gang_lock(job: str, client: str, dask_scheduler: Scheduler) -> None:
    if client in dask_scheduler.clients:
        await dask_scheduler.plugins[Supervisor.name].gang_lock.take(job, client)


def release_gang_lock(job: str, dask_scheduler: Scheduler) -> None:
    dask_scheduler.plugins[Supervisor.name].gang_lock.end(job)


def progress(patience: float, dask_scheduler: Scheduler) -> tuple[int, bool, list[str]]:
    """For `Client.run_on_scheduler`: a count of finished tasks and of loops' reports; whether a
    live worker runs a task of the user's, which may rightly take any time; and the workers."""
    busy = any(
        _pin(task) != FIXED
        for worker in dask_scheduler.workers.values()
        if time.time() - worker.last_seen < patience
        for task in worker.executing
    )
    supervisor = dask_scheduler.plugins.get(Supervisor.name)
    reports = (w.metrics.get(METRIC, {}).get("reports", 0) for w in dask_scheduler.workers.values())
    return getattr(supervisor, "finished", 0) + sum(reports), busy, list(dask_scheduler.workers)
