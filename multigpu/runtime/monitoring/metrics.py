"""A worker's state in a few numbers, which ride on its heartbeats to the scheduler.

So watching a cluster costs one small call to the scheduler, whatever its size, and needs no port.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from distributed import Scheduler, Worker

from multigpu.backend.protocol import Backend
from multigpu.runtime.data.memory_budget import memory_of, spill_limit
from multigpu.runtime.monitoring.telemetry import HISTORY, Recorder

METRIC = "multigpu"


class Transfers:
    """What a worker has fetched from others. Dask's own log keeps only the last thousand."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._last = worker, (worker.transfer_incoming_log or [None])[-1]
        self.log: deque[dict[str, Any]] = deque(maxlen=HISTORY)
        self.bytes = 0

    def collect(self) -> None:
        new = []
        for entry in reversed(self._worker.transfer_incoming_log):
            if entry is self._last:
                break
            new.append(entry)
        for entry in reversed(new):
            self._last, self.bytes = entry, self.bytes + entry["total"]
            started = entry["start"] - self._worker.scheduler_delay  # by this host's clock
            seconds = entry["stop"] - entry["start"]
            self.log.append(
                {
                    "started": started,
                    "seconds": seconds,
                    "bytes": entry["total"],
                    "source": entry["who"],
                }
            )


def metrics_of(
    worker: Worker, backend: Backend, recorder: Recorder, transfers: Transfers
) -> dict[str, Any]:
    (used, free), (flops, jobs) = memory_of(worker, backend), recorder.progress()
    return {
        "time": time.time(),
        "utilisation": backend.utilisation(),
        "used": used,
        "limit": min(used + free, spill_limit(worker) or used + free),
        "spilled": _spilled(worker),
        "flops": flops,
        "received": transfers.bytes + recorder.received,
        "jobs": jobs,
        "reports": recorder.reports,
    }


def _spilled(worker: Worker) -> int:
    """From a GPU to the host or further, and from a CPU worker to disk."""
    data, tasks = worker.data, worker.state.tasks
    if not hasattr(data, "device_keys"):
        return int(getattr(getattr(data, "spilled_total", None), "memory", 0))
    away = data.device_keys - data.device.keys()
    return sum(tasks[key].get_nbytes() for key in away if key in tasks)


def gather_metrics(dask_scheduler: Scheduler) -> dict[str, dict[str, Any]]:
    """By address: the worker's name, its seconds of silence, and its vitals if it has sent any."""
    now = time.time()
    return {
        address: {"worker": str(w.name), "silent": now - w.last_seen, **w.metrics.get(METRIC, {})}
        for address, w in dask_scheduler.workers.items()
    }


def flops_done(metrics: dict[str, dict[str, Any]], job: str) -> float:
    return sum(w.get("jobs", {}).get(job, {}).get("flops", 0) for w in metrics.values())
