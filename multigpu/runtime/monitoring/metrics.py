"""A worker's state in a few numbers, which its heartbeats carry to the scheduler.

Watching a cluster of any size therefore costs one small call to the scheduler, and needs no port.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from distributed import Scheduler, Worker

from multigpu.backend.protocol import Backend
from multigpu.runtime import dask_compat
from multigpu.runtime.data.memory_budget import memory_of
from multigpu.runtime.monitoring.telemetry import HISTORY, Recorder

METRIC = "multigpu"


class Transfers:
    """A log of what a worker has fetched from others. Dask's own keeps only a thousand entries."""

    def __init__(self, worker: Worker) -> None:
        self._source = dask_compat.TransferLog(worker)
        self.log: deque[dict[str, Any]] = deque(maxlen=HISTORY)
        self.bytes = 0

    def collect(self) -> None:
        for transfer in self._source.read():
            self.bytes += transfer["bytes"]
            self.log.append(transfer)


def metrics_of(
    worker: Worker, backend: Backend, recorder: Recorder, transfers: Transfers
) -> dict[str, Any]:
    busy = dask_compat.is_executing(worker)
    recorder.settle()  # A task that has ended must be counted before its worker is called idle.
    (used, free), (flops, jobs) = memory_of(worker, backend), recorder.progress()
    return {
        "time": time.time(),
        "utilisation": backend.utilisation(),
        "used": used,
        "limit": min(used + free, dask_compat.spill_limit(worker) or used + free),
        "spilled": dask_compat.spilled_bytes(worker),
        "flops": flops,
        "busy": busy or not recorder.is_idle(),
        "received": transfers.bytes + recorder.received,
        "jobs": jobs,
        "reports": recorder.reports,
    }


def gather_metrics(dask_scheduler: Scheduler) -> dict[str, dict[str, Any]]:
    """Return each worker's name, seconds of silence and latest metrics, if any, by address."""
    return {
        address: {"worker": w.name, "silent": w.silent, **w.metrics.get(METRIC, {})}
        for address, w in dask_compat.worker_states(dask_scheduler).items()
    }


def flops_done(metrics: dict[str, dict[str, Any]], job: str) -> float:
    return sum(w.get("jobs", {}).get(job, {}).get("flops", 0) for w in metrics.values())
