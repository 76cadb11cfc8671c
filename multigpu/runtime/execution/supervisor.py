"""Our scheduler plugin, which holds the gang lock, follows lazy work and deals with losses."""

from __future__ import annotations

import logging
import time
from contextlib import AbstractContextManager, suppress
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin

from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.execution.gang_lock import GangLock
from multigpu.runtime.monitoring.activity import current
from multigpu.runtime.monitoring.lazy_jobs import LazyJobs
from multigpu.runtime.monitoring.metrics import METRIC, gather_metrics

ANNOTATION = "multigpu"
FIXED = "fixed"
"""Marks a task that needs its worker's state, and so fails when that worker goes."""
MOVABLE = "movable"
"""Marks a task that only prefers its workers, and runs elsewhere when they go."""
_OPERATION = "multigpu_operation"
_SPAN, _SPARE_GROUPS = "multigpu", 100


def submitting() -> AbstractContextManager[None]:
    """Mark the graphs that are submitted inside the block as the current operation's.

    They share one span, unless the caller has opened one. Dask would make a span for nearly every
    graph, and it keeps each for ever, with its task groups.
    """
    span = {} if "span" in dask.get_annotations() else dask_compat.span_annotation(_SPAN)
    operation = current.get()
    return dask.annotate(**span, **{_OPERATION: operation.id if operation else ""})


class Supervisor(SchedulerPlugin):
    """Moves or fails tasks that are pinned to a lost worker, which Dask would leave waiting."""

    name = "multigpu"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.finished, self.gang_lock = 0, GangLock()
        self.lazy: dict[str, LazyJobs] = {}
        """By client."""
        self.last_loss: tuple[str, float] | None = None
        """The address of the worker that went last, and when."""
        logging.getLogger("distributed.scheduler").addFilter(dask_compat.shorten_losses)

    def update_graph(
        self,
        scheduler: Scheduler,
        *,
        client: str,
        keys: set[object],
        annotations: dict[str, dict[object, Any]],
        **kwargs: Any,
    ) -> None:
        dask_compat.trim_span(scheduler, _SPAN, _SPARE_GROUPS)
        if FIXED not in annotations.get(ANNOTATION, {}).values():  # Only plans have such tasks.
            operation = next(iter(annotations.get(_OPERATION, {}).values()), "")
            self.lazy.setdefault(client, LazyJobs(scheduler)).add_graph(keys, operation)

    def transition(self, key: object, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        for jobs in self.lazy.values():
            jobs.transition(key, finish)
        if finish in ("memory", "erred"):
            self.finished += 1
        elif finish == "no-worker":
            dask_compat.loop_of(self._scheduler).call_soon(self._settle, key)
        elif finish == "waiting" and dask_compat.failed_input(self._scheduler, key):
            dask_compat.loop_of(self._scheduler).call_soon(self._pass_on_failure, key)

    def _pass_on_failure(self, key: object) -> None:
        """Fail a lost result whose input had failed earlier, which Dask would leave waiting."""
        if culprit := dask_compat.failed_input(self._scheduler, key):
            dask_compat.fail_because_of(self._scheduler, key, culprit)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.last_loss = worker, time.monotonic()
        # Some of these tasks may have been waiting for that worker to end a pause.
        for key in dask_compat.unrunnable_keys(scheduler):
            self._settle(key)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.gang_lock.end_all_of(client)
        self.lazy.pop(client, None)

    def _settle(self, key: object) -> None:
        """Move or fail one of our tasks, if all the workers that it is pinned to have gone."""
        if not (found := dask_compat.stranded(self._scheduler, key)):
            return
        workers, annotations = found
        if annotations.get(ANNOTATION) == MOVABLE:
            dask_compat.run_anywhere(self._scheduler, key)
        elif annotations.get(ANNOTATION) == FIXED:
            error = WorkerLostError(
                f"worker {', '.join(workers)} has gone: it died or was stopped, and its part of "
                "this result is lost; run the operation again"
            )
            dask_compat.fail_task(self._scheduler, key, error)


def _supervisor_of(scheduler: Scheduler) -> Supervisor:
    return dask_compat.plugin_named(scheduler, Supervisor.name)


async def acquire_gang_lock(job: str, client: str, dask_scheduler: Scheduler) -> None:
    if dask_compat.is_connected(dask_scheduler, client):
        await _supervisor_of(dask_scheduler).gang_lock.take(job, client)


def release_gang_lock(job: str, dask_scheduler: Scheduler) -> None:
    _supervisor_of(dask_scheduler).gang_lock.end(job)


def readings(client: str, dask_scheduler: Scheduler) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return what the monitor shows: the workers' metrics, and the client's lazy jobs."""
    jobs = _supervisor_of(dask_scheduler).lazy.get(client)
    return gather_metrics(dask_scheduler), jobs.report() if jobs else []


def lazy_results(client: str, dask_scheduler: Scheduler) -> list[object]:
    """Return the keys that the client's lazy jobs have yet to make for it."""
    jobs = _supervisor_of(dask_scheduler).lazy.get(client)
    return jobs.wanted() if jobs else []


def last_loss(dask_scheduler: Scheduler) -> tuple[str, float] | None:
    """Return the address of the worker that went last, if any has, and how many seconds ago."""
    loss = _supervisor_of(dask_scheduler).last_loss
    return (loss[0], time.monotonic() - loss[1]) if loss else None


def progress(patience: float, dask_scheduler: Scheduler) -> tuple[int, bool, list[str]]:
    """Tell the watchdog, through `Client.run_on_scheduler`, whether the cluster is advancing.

    Returns a count of finished tasks and of loops' reports, whether a live worker is running a
    task of the user's (which may rightly take any time), and the workers' addresses.
    """
    workers = dask_compat.worker_states(dask_scheduler)
    busy = any(
        annotations.get(ANNOTATION) != FIXED
        for worker in workers.values()
        if worker.silent < patience
        for annotations in worker.executing
    )
    count = sum(worker.metrics.get(METRIC, {}).get("reports", 0) for worker in workers.values())
    with suppress(KeyError):  # The first waits come before the supervisor is registered.
        count += _supervisor_of(dask_scheduler).finished
    return count, busy, list(workers)
