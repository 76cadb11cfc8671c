"""The worker plugin that owns a backend, and the wrapper through which every task reaches it."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker
from tornado.ioloop import PeriodicCallback

from multigpu.backend.cpu import process
from multigpu.backend.cuda import inventory
from multigpu.backend.protocol import Backend
from multigpu.backend.select import CPU, backend_of, cuda_backend
from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster import dask_cuda_compat
from multigpu.runtime.comm import nccl
from multigpu.runtime.comm.control_channel import ControlChannel
from multigpu.runtime.data import loans, payload
from multigpu.runtime.data.gpu_array import gpu_array_type, unwrapped, wrapped
from multigpu.runtime.data.memory_budget import MemoryBudget, budget_of, memory_of
from multigpu.runtime.data.payload import DevicePayload, Undelivered
from multigpu.runtime.monitoring.metrics import METRIC, Transfers, metrics_of
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Recorder, Work, running, task_name

_TIDY_MILLISECONDS = 20
_IDLE_SECONDS, _CROWDED = 30, 0.6
_SPILL_SHARE = 0.8
"""The fraction of a pool that stored results may take. Running tasks need the rest."""


class BackendPlugin(WorkerPlugin):
    """Gives each worker a backend, however late it joins. Dask-CUDA workers get CUDA's.

    `sharers` is the number of workers that divide a GPU's memory, and `spill_fraction` their
    `device_memory_limit` as a fraction of that GPU. `blas_threads` is for CPU workers.
    """

    name = "multigpu"
    idempotent = True
    failure: str | None = None

    def __init__(
        self,
        *,
        sharers: int = 1,
        spill_fraction: float | None = None,
        blas_threads: int | None = None,
    ) -> None:
        self._sharers, self._spill_fraction = sharers, spill_fraction
        self._blas_threads = blas_threads

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        try:
            self.backend = self._start_backend()
        except Exception as error:
            # Dask only logs this for a worker that joins late, and lets it take work.
            self.failure = (
                f"worker {worker.address} could not start its backend ({error!r}); "
                "remove the cause, and restart that worker"
            )
            raise
        self.recorder, self.channel = Recorder(), ControlChannel(worker)
        dask_compat.name_recipients(worker)
        self._reported: set[object] = set()
        self._trimmed_at = time.monotonic()
        if dask_compat.has_nanny(worker) and threading.current_thread() is threading.main_thread():
            # Jupyter and terminals interrupt a whole process group. Stopping is the nanny's job.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._transfers, self._identity = Transfers(worker), self.identity()
        dask_compat.set_metric(worker, METRIC, self._metrics)
        self._chores = PeriodicCallback(self._tidy, _TIDY_MILLISECONDS)
        self._chores.start()
        logging.getLogger("distributed.worker").addFilter(self._is_news)

    def _start_backend(self) -> Backend:
        if dask_compat.is_cuda_worker(self._worker):
            backend = cuda_backend()
            pool = backend.serve(self._sharers, dask_cuda_compat.maximum_pool_size(self._worker))
            self._fit_spill_limit(pool.total, pool.limit)
            dask_compat.register_device_type(DevicePayload, DevicePayload.is_on_gpu)
            gpu_array_type()  # It imports Dask's arrays, for which the first task should not wait.
            return backend
        if self._blas_threads:
            process.tune(self._blas_threads)
        return CPU

    def _fit_spill_limit(self, device_bytes: int, pool_bytes: int) -> None:
        """Make the worker spill before its pool is full.

        Dask-CUDA knows neither the pool's limit nor, under MIG, the device's size.
        """
        if limit := dask_compat.spill_limit(self._worker):
            if self._spill_fraction:
                limit = int(self._spill_fraction * device_bytes)
            fitted = limit if limit <= pool_bytes else int(_SPILL_SHARE * pool_bytes)
            dask_cuda_compat.set_spill_limit(self._worker, fitted)

    def teardown(self, worker: Worker) -> None:
        if self.failure:
            return
        logging.getLogger("distributed.worker").removeFilter(self._is_news)
        self._chores.stop()
        dask_compat.set_metric(worker, METRIC, None)
        self.channel.close()
        loans.close_links()
        nccl.disconnect()
        self.backend.close()

    def leave_if_broken(self) -> None:
        """Exit if the CUDA context is broken, since only a new process can get a new one."""
        if self.backend.is_broken():
            logging.getLogger("multigpu").critical(
                "worker %s stops: a kernel's fault has broken its CUDA context", self._worker.name
            )
            os._exit(1)

    def _tidy(self) -> None:
        self.leave_if_broken()
        self.recorder.settle()
        self._transfers.collect()
        self._trim()

    def _trim(self) -> None:
        """Give the host back idle pinned memory, at once if Dask would otherwise spill."""
        now = time.monotonic()
        if self._trimmed_at < now - 1 and not dask_compat.is_executing(self._worker):
            self._trimmed_at, limit = now, dask_compat.host_memory_limit(self._worker)
            crowded = self.backend.host.pinned().idle and 0 < _CROWDED * limit < CPU.memory().used
            self.backend.host.trim(0 if crowded else _IDLE_SECONDS)
            loans.close_links(_IDLE_SECONDS)

    def _metrics(self, worker: Worker) -> dict[str, Any]:
        return {
            **self._identity,
            **metrics_of(worker, self.backend, self.recorder, self._transfers),
        }

    def _is_news(self, record: logging.LogRecord) -> bool:
        """Filter our tasks' errors out of the worker's log, since they reach the caller anyway."""
        with suppress(KeyError):
            self._reported.remove(dask_compat.failed_task_in(record))
            return False
        return True

    def memory_budget(self) -> MemoryBudget:
        return budget_of(self._worker, self.backend)

    def identity(self) -> dict[str, Any]:
        device = self.backend.describe()
        return {
            "worker": str(self._worker.name),
            "address": self._worker.address,
            "host": socket.gethostname(),
            "backend": self.backend.name,
            "device": device["name"],
            "device_id": device["id"],
        }

    def nvlink_domain(self) -> str:
        where = self._identity["device_id"], self._identity["host"]
        return inventory.nvlink_domain(*where) if self.backend.name == "cuda" else ""

    def report(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        totals, tasks = self.recorder.read()
        status = {
            **self.identity(),
            "memory": memory_of(self._worker, self.backend)._asdict(),
            "host_memory": {**self.backend.host.pinned()._asdict(), "shared": loans.shared_bytes()},
            "received": {
                route: payload.received[route] for route in ("ipc", "ucx", "host", "nccl")
            },
            "totals": totals,
        }
        return status, [{**task, "worker": status["worker"]} for task in tasks]

    def history(self, since: float | None = None) -> dict[str, Any]:
        """Return the tasks and transfers that began after `since`, by this host's clock."""
        self._transfers.collect()
        totals, tasks = self.recorder.read()
        now = time.time()
        return {
            **self._identity,
            "time": now,
            "idle": self.recorder.is_idle(),
            "count": totals["tasks"],
            "tasks": [task for task in tasks if task["started"] >= (since or now)],
            "transfers": [t for t in self._transfers.log if t["started"] >= (since or now)],
        }

    def run(self, label: Label, work: Work | None, function: Callable[..., Any], args: Any) -> Any:
        key, started = self._worker.get_current_task(), time.time()
        try:
            for value in _payloads(args):
                if isinstance(value, Undelivered):
                    raise value.error
            with self.backend.task():
                with self.backend.timer() as timer, running(work or NO_WORK) as task:
                    result = wrapped(function(self.backend, *map(_plain, args)))
                self.backend.record().wait()
        except Exception as error:
            self.leave_if_broken()
            self._reported.add(key)
            traceback.clear_frames(error.__traceback__)
            # Dask leaves a failed task's inputs in a reference cycle, and their memory with them.
            loop = dask_compat.loop_of(self._worker)
            with suppress(RuntimeError):  # The worker may have closed its loop.
                loop.call_soon_threadsafe(lambda: loop.call_later(0.5, gc.collect))
            raise
        if work:
            self.recorder.add(label, task_name(function), started, task.work, timer)
        return result


def _plain(value: object) -> object:
    """Our own code calls CuPy directly, which is quicker than through a `GpuArray`."""
    return list(map(_plain, value)) if type(value) is list else unwrapped(value)


def _payloads(args: Iterable[object]) -> Iterator[DevicePayload]:
    for value in args:
        if isinstance(value, DevicePayload):
            yield value
        elif isinstance(value, list):
            yield from _payloads(value)


def plugin_of(worker: Worker) -> BackendPlugin:
    plugin = dask_compat.plugin_named(worker, BackendPlugin.name)
    if plugin.failure:
        raise WorkerLostError(plugin.failure)
    return plugin


def run_task(label: Label, work: Work | None, function: Callable[..., Any], *args: object) -> Any:
    """Call ``function(backend, *args)`` with this worker's backend.

    Outside a worker, the backend is that of the arguments' device. Without `work` the task is left
    out of traces, which suits one that records its own steps.
    """
    plugin = None
    with suppress(ValueError, KeyError):
        plugin = plugin_of(get_worker())
    if plugin:
        return plugin.run(label, work, function, args)
    backend = backend_of(*args, *(array for value in _payloads(args) for array in value.arrays()))
    with backend.task():
        return function(backend, *args)


def ask(method: str, *args: object, dask_worker: Worker) -> Any:
    """Call a method of the worker's plugin. The client passes this function to `Client.run`."""
    plugin = plugin_of(dask_worker)
    plugin.leave_if_broken()
    return getattr(plugin, method)(*args)
