"""Every use of a private or undocumented name of Dask, `distributed` or Dask-CUDA.

Each has a test in tests/runtime/test_dask_compat.py, which fails when a new release moves it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import pickle
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask._task_spec import convert_legacy_graph, cull
from dask.layers import ArrayBlockwiseDep
from dask.task_spec import DataNode, GraphNode, Task
from distributed import Client, Scheduler, SchedulerPlugin, Worker
from distributed.client import AllExit, FutureCancelledError
from distributed.comm import connect
from distributed.core import Status
from distributed.deploy import Cluster
from distributed.protocol import cuda, deserialize, register_serialization_family
from distributed.shuffle._core import P2PBarrierTask

from multigpu.errors import CancelledError as OurCancelledError
from multigpu.errors import WorkerLostError

Result = TypeVar("Result")

# Arrays and serialization

cuda_serialize, cuda_deserialize = cuda.cuda_serialize, cuda.cuda_deserialize
cuda_dumps, cuda_loads = cuda.cuda_dumps, cuda.cuda_loads

_RECIPIENT = "multigpu-worker"
UPLOAD = "multigpu-upload"
"""A serializer may put this key in its header. `peek` clears it, to ask for host arrays."""


def meta_of(array: Any) -> Any:
    """Return an empty array of the type of a Dask array's chunks."""
    return array._meta


class PerChunk(ArrayBlockwiseDep):
    """An argument of `map_blocks`, after the first, that gives each task ``make(its index)``.

    Fusion keeps one of several such arguments if they are equal, `name` included.
    """

    def __init__(self, name: str, chunks: Any, make: Callable[[tuple[int, ...]], object]) -> None:
        super().__init__(chunks)
        self.name, self._make = name, make

    def __getitem__(self, index: tuple[int, ...]) -> object:
        return self._make(index)


def arguments_of(node: object) -> Iterator[object]:
    """Yield the arguments of a task, of the tasks that are fused in it, and of their partials."""
    if isinstance(node, DataNode):
        yield from arguments_of(node.value)
    elif isinstance(node, Task):
        for part in (node.func, *node.args):
            yield from arguments_of(part)
    elif type(node) is dict and isinstance(next(iter(node.values()), None), GraphNode):
        for fused in node.values():
            yield from arguments_of(fused)
    elif isinstance(node, partial):
        yield from node.args
    else:
        yield node


def tasks_of(array: Any) -> dict[Any, Any]:
    """Return a Dask array's tasks by key, each with its `dependencies`."""
    return convert_legacy_graph(dict(array.dask))


def is_barrier(task: object) -> bool:
    """Return whether a task belongs to a rechunk from peer to peer, which only a scheduler runs."""
    return isinstance(task, P2PBarrierTask)


def culled(tasks: dict[Any, Any], key: object) -> dict[Any, Any]:
    """Return the tasks that one result needs."""
    return cull(tasks, [key])


def chunk_bytes(array: Any, key: Any) -> int:
    """Return the size of a task's result if it is a chunk of an array that this one is made of."""
    layer = array.dask.layers.get(key[0]) if isinstance(key, tuple) else None
    about = getattr(layer, "collection_annotations", None) or {}
    nbytes = math.prod(about["chunksize"]) * about["dtype"].itemsize if "chunksize" in about else 0
    return 0 if math.isnan(nbytes) else int(nbytes)


def recipient_of(context: Mapping[str, Any] | None) -> str | None:
    """Return the address that a serializer's value is sent to, or None if it is being spilled."""
    recipient = (context or {}).get("recipient", {})
    return recipient.get(_RECIPIENT) or recipient.get("address")


def name_recipients(worker: Worker) -> None:
    """Make `recipient_of` give the address of a worker that fetches a value from this one.

    Dask would give the port from which that worker has connected, which identifies only its host.
    """

    async def get_data(comm: Any, serializers: Any = None, **request: Any) -> Any:
        comm.remote_info[_RECIPIENT] = request.get("who")
        return await worker.get_data(comm, serializers=serializers, **request)

    worker.handlers["get_data"] = get_data


# Clients and clusters


def loop_of(owner: Client | Worker | Scheduler) -> asyncio.AbstractEventLoop:
    return owner.loop.asyncio_loop


def is_running(client: Client) -> bool:
    return bool(client.status == "running")


def reports_lost_result(error: BaseException) -> bool:
    """Return whether this is Dask's error for a result that it has lost and cannot recompute."""
    return type(error) is RuntimeError and str(error) == "Worker holding Actor was lost"


class CancelledError(OurCancelledError, FutureCancelledError):
    """Ours, and also what `distributed.wait` requires of a cancelled result."""

    def __str__(self) -> str:
        return str(self.msg)


def give_up(client: Client, keys: Iterable[object], message: str) -> None:
    """Release those of these results that are pending, so that waiting for one raises our error.

    Call it on the client's loop. `Client.cancel` would raise Dask's error, and its request fails on
    the scheduler when a result has a dependent that no client holds.
    """
    for key in keys:
        if (state := client.futures.get(key)) and state.status == "pending":
            client._release_key(key)
            state.exception = CancelledError(key, "Cancel", message)


def quieten_interrupts(client: Client) -> None:
    """Keep asyncio from logging the waits that an interrupted `compute` leaves behind."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), AllExit):
            loop.default_exception_handler(context)

    if loop_of(client).get_exception_handler() is None:
        loop_of(client).set_exception_handler(handle)


class KeepsNannies:
    """A mixin for a local cluster, which leaves the restart of dead workers to their nannies.

    Dask closes a nanny for good if its worker is absent 15 s after a death. That happens when the
    worker is slow to restart, or has just died again.
    """

    def _update_worker_status(self, op: str, msg: Any) -> None:
        Cluster._update_worker_status(self, op, msg)


def sharing_cuda_cluster(**settings: Any) -> Any:
    """Start a `LocalCUDACluster` that deals its GPUs to any number of workers, not one each."""
    from dask_cuda import LocalCUDACluster

    class SharingCluster(KeepsNannies, LocalCUDACluster):
        def new_worker_spec(self) -> dict[int, Any]:
            rank = min(set(range(len(self.worker_spec) + 1)) - set(self.worker_spec))
            devices = self.cuda_visible_devices
            others = dict.fromkeys(set(devices) - {devices[rank % len(devices)]})
            only_that_one_free = SimpleNamespace(**{**vars(self), "worker_spec": others})
            (spec,) = LocalCUDACluster.new_worker_spec(only_that_one_free).values()
            return {rank: spec}

    return SharingCluster(**settings)


# Workers


def plugin_named(server: Worker | Scheduler, name: str) -> Any:
    """Raises `KeyError` if no plugin of that name is registered."""
    return server.plugins[name]


def is_cuda_worker(worker: Worker) -> bool:
    return any(type(p).__module__.startswith("dask_cuda") for p in worker.plugins.values())


def has_nanny(worker: Worker) -> bool:
    return bool(worker.nanny)


def is_wanted(worker: Worker, key: object) -> bool:
    """Return whether a running task should go on: it is not cancelled, nor its worker closing."""
    state = getattr(worker.state.tasks.get(key), "state", None)
    return state == "executing" and worker.status in (Status.running, Status.paused)


def is_executing(worker: Worker) -> bool:
    return bool(worker.state.executing_count)


def set_metric(worker: Worker, name: str, metric: Callable[[Worker], object] | None) -> None:
    """Add a value to the worker's heartbeats, or with None remove it."""
    # This makes a new dict, since a heartbeat may be iterating over the old one.
    others = {other: function for other, function in worker.metrics.items() if other != name}
    worker.metrics = {**others, name: metric} if metric else others


def failed_task_in(record: logging.LogRecord) -> object:
    """Return the key of the task whose failure a worker's log record reports, or None."""
    if isinstance(record.args, tuple) and str(record.msg).startswith("Compute Failed"):
        return record.args[0]
    return None


def accept_streams(worker: Worker, name: str, read: Callable[[Any, str], Awaitable[None]]) -> None:
    """Have the worker call ``read(comm, origin)`` for each connection from `open_stream`."""

    async def handler(comm: Any, origin: str) -> Status:
        await read(comm, origin)
        return Status.dont_reply

    worker.handlers[name] = handler


async def open_stream(worker: Worker, address: str, name: str) -> Any:
    """Connect to another worker's `accept_streams`, with this worker's security settings."""
    comm = await connect(address, **worker.connection_args)
    comm.remote_info[_RECIPIENT] = address
    try:
        await comm.write({"op": name, "reply": False, "origin": worker.address})
    except BaseException:
        comm.abort()
        raise
    return comm


class TransferLog:
    """Reads the entries that Dask adds, from now on, to a worker's log of fetched values."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._last = worker, (worker.transfer_incoming_log or [None])[-1]

    def read(self) -> list[dict[str, Any]]:
        """Return the transfers since the last call, oldest first, timed by this host's clock."""
        new = []
        for entry in reversed(self._worker.transfer_incoming_log):
            if entry is self._last:
                break
            new.append(entry)
        self._last = new[0] if new else self._last
        return [
            {
                "started": entry["start"] - self._worker.scheduler_delay,
                "seconds": entry["stop"] - entry["start"],
                "bytes": entry["total"],
                "source": entry["who"],
            }
            for entry in reversed(new)
        ]


# A worker's stored values. Dask-CUDA keeps them on the device, then on the host, then on disk.


def register_device_type(kind: type, is_on_gpu: Callable[[Any], bool]) -> None:
    """Tell Dask-CUDA which values of a type count against its `device_memory_limit`."""
    from dask_cuda.is_device_object import is_device_object

    is_device_object.register(kind)(is_on_gpu)


def host_memory_limit(worker: Worker) -> int:
    """Return Dask's `memory_limit` in bytes, or 0 if there is none."""
    return int(worker.memory_manager.memory_limit or 0)


def spill_limit(worker: Worker) -> int:
    """Return Dask-CUDA's `device_memory_limit` in bytes, or 0 if the worker does not spill."""
    return int(getattr(getattr(worker.data, "device_buffer", None), "n", 0))


def spilled_bytes(worker: Worker) -> int:
    """Return the size of what a GPU worker has moved off its device, or a CPU worker to disk."""
    data, tasks = worker.data, worker.state.tasks
    if not hasattr(data, "device_keys"):
        return int(getattr(getattr(data, "spilled_total", None), "memory", 0))
    away = data.device_keys - data.device.keys()
    return sum(tasks[key].get_nbytes() for key in away if key in tasks)


def peek(worker: Worker, key: object) -> Any:
    """Return the value that the worker stores under `key`, without moving it to the device.

    In a value that has been spilled, NumPy arrays take the place of CuPy's. They share memory with
    the stored copy, so the caller must not write to them. Raises `KeyError` if there is no value.
    """
    data = worker.data
    if not hasattr(data, "device_keys"):
        return _on_event_loop(worker, lambda: data[key])

    def in_memory() -> tuple[Any, bool]:
        for plain_dict in (data.device, data.others):
            with suppress(KeyError):
                return plain_dict[key], False
        return data.host[key], key in data.device_keys

    def anywhere() -> tuple[Any, bool]:
        with suppress(KeyError):
            return in_memory()
        return data.host_buffer[key], key in data.device_keys

    try:
        value, spilled = in_memory()
        settled = spilled == (type(value).__name__ == "DeviceSerialized")
    except KeyError:
        settled = False
    if not settled:  # The value is on disk, or the event loop was moving or deleting it.
        value, spilled = _on_event_loop(worker, anywhere)
    return deserialize(_for_host(value.header), value.frames) if spilled else value


def _for_host(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a spilled value's header, by which it deserializes to host arrays."""
    if "sub-headers" in header:
        return {**header, "sub-headers": [_for_host(item) for item in header["sub-headers"]]}
    if header.get("type") == "cupy.ndarray":
        return {**header, "serializer": "multigpu-host"}
    if UPLOAD in header.get("sub-header", ()):
        return {**header, "sub-header": {**header["sub-header"], UPLOAD: False}}
    return dict(header)


def _load_on_host(header: Mapping[str, Any], frames: list[Any]) -> Any:
    layout, buffer = header["sub-header"], memoryview(frames[0]).toreadonly()
    return np.ndarray(layout["shape"], layout["typestr"], buffer, strides=layout["strides"])


def _never_dump(value: object) -> Any:
    raise NotImplementedError("this serialization family only loads")


register_serialization_family("multigpu-host", _never_dump, _load_on_host)


@contextmanager
def making_room(worker: Worker, nbytes: int) -> Iterator[None]:
    """Spill stored values, so that `nbytes` of `device_memory_limit` stay free inside the block.

    Spilling frees a value's device memory only if nothing else, such as a task, refers to it.
    """
    if nbytes <= 0 or not spill_limit(worker):
        yield
        return
    buffer = worker.data.device_buffer

    def reserve(change: int) -> None:
        buffer.offset += change

    _on_event_loop(worker, lambda: reserve(nbytes))
    try:
        _on_event_loop(worker, buffer.evict_until_below_target)
        yield
    finally:
        _on_event_loop(worker, lambda: reserve(-nbytes))


def _on_event_loop(worker: Worker, function: Callable[[], Result]) -> Result:
    """Call `function` in the only thread from which Dask changes the worker's stored values."""
    loop = loop_of(worker)
    try:
        already_there = asyncio.get_running_loop() is loop
    except RuntimeError:
        already_there = False
    if already_there:
        return function()

    async def call() -> Result:
        return function()

    if loop.is_running():
        pending = asyncio.run_coroutine_threadsafe(call(), loop)
        while loop.is_running():
            if concurrent.futures.wait([pending], 1).done:
                return pending.result()
    raise WorkerLostError("this worker has closed; run the operation again")


# The scheduler


class WorkerState(NamedTuple):
    name: str
    silent: float
    """The seconds since its last heartbeat."""
    metrics: Mapping[str, Any]
    executing: list[Mapping[str, Any]]
    """The annotations of each task that it is running."""


def worker_states(scheduler: Scheduler) -> dict[str, WorkerState]:
    """Return what the scheduler knows of each worker, by address."""
    now = time.time()
    return {
        address: WorkerState(
            str(w.name), now - w.last_seen, w.metrics, [t.annotations or {} for t in w.executing]
        )
        for address, w in scheduler.workers.items()
    }


def is_connected(scheduler: Scheduler, client: str) -> bool:
    return client in scheduler.clients


def bytes_held(scheduler: Scheduler, keys: Iterable[object]) -> Counter[str]:
    """Return how many bytes of these results each worker holds, by the worker's name."""
    held = Counter[str]()
    for task in filter(None, map(scheduler.tasks.get, keys)):
        for worker in task.who_has or ():
            held[str(worker.name)] += task.get_nbytes()
    return held


def tasks_needed(scheduler: Scheduler, keys: Iterable[object]) -> dict[object, object]:
    """Return by key the tasks that a new graph starts for these results, and those it waits for.

    The inputs of a task that is already under way are left out, so the cost is the new graph's.
    """
    needed, stack = {}, [scheduler.tasks[key] for key in keys]
    while stack:
        task = stack.pop()
        if task.key not in needed and task.state not in ("memory", "erred"):
            needed[task.key] = task.run_spec
            stack += task.dependencies if task.state == "released" else ()
    return needed


def is_given_up(scheduler: Scheduler, key: object) -> bool:
    """Return whether a task is released for good, and not just on its way to another worker."""
    task = scheduler.tasks[key]
    return task.state in ("released", "forgotten") and not (task.who_wants or task.waiters)


def error_text(scheduler: Scheduler, key: object) -> str:
    """Return the type and the message of the error with which a task, or an input, has failed."""
    task = scheduler.tasks[key]
    culprit = task.exception_blame or task
    with suppress(Exception):  # The error's class may be unknown to the scheduler.
        kept = culprit.exception
        error = pickle.loads(kept if type(kept) is bytes else deserialize(kept.header, kept.frames))
        return f"{type(error).__name__}: {error}"
    return str(culprit.exception_text)


def span_annotation(name: str) -> dict[str, Any]:
    """Return the annotation of one lasting span, where `distributed.span` would make a new one."""
    return {"span": {"name": (name,), "ids": (name,)}}


def trim_span(scheduler: Scheduler, name: str, slack: int) -> None:
    """Keep such a span from holding more than `slack` task groups beyond the scheduler's own."""
    spans, live = scheduler.extensions.get("spans"), scheduler.task_groups
    if not (span := spans and spans.spans.get(name)):
        return
    if span.metadata:
        del span.metadata["collections"][:-1]
    if len(span.groups) > len(live) + slack:
        # Dask cannot tell the end of a span that has no group.
        span.groups = {g for g in span.groups if live.get(g.name) is g} or {span.groups.pop()}


def shorten_losses(record: logging.LogRecord) -> bool:
    """A filter for the scheduler's log, which would list every key that a worker took along."""
    text = str(record.msg)
    if found := re.match(r"Removing worker '(\S+)' caused the cluster to lose", text):
        record.msg = f"worker {found[1]} died or was stopped, and the data that it held is lost"
    return True


def unrunnable_keys(scheduler: Scheduler) -> list[object]:
    return [task.key for task in scheduler.unrunnable]


def stranded(scheduler: Scheduler, key: object) -> tuple[list[str], Mapping[str, Any]] | None:
    """If a task is pinned to workers that have all gone, return them and its annotations."""
    task = scheduler.tasks.get(key)
    wanted = task.worker_restrictions if task and task.state == "no-worker" else None
    if not wanted or any(address in scheduler.workers for address in wanted):
        return None
    return sorted(wanted), task.annotations or {}


def run_anywhere(scheduler: Scheduler, key: object) -> None:
    """Let a stranded task run on any worker."""
    scheduler.tasks[key].worker_restrictions = None
    scheduler.transitions({key: "processing"}, f"multigpu-worker-lost-{time.time()}")


def fail_task(scheduler: Scheduler, key: object, error: Exception) -> None:
    """Fail a stranded task, and the tasks that depend on it."""
    stimulus = f"multigpu-worker-lost-{time.time()}"
    following = scheduler.transition(
        key, "erred", exception=pickle.dumps(error), cause=key, stimulus_id=stimulus
    )
    scheduler.transitions(following, stimulus)


def failed_input(scheduler: Scheduler, key: object) -> object:
    """If a task waits for an input that has failed, return the key of the task at fault."""
    task = scheduler.tasks.get(key)
    inputs = task.dependencies if task and task.state == "waiting" else ()
    blamed = (other.exception_blame for other in inputs if other.state == "erred")
    return next((culprit.key for culprit in blamed if culprit), None)


def fail_because_of(scheduler: Scheduler, key: object, culprit: object) -> None:
    """Fail a waiting task with the error of a task that has failed already."""
    scheduler.tasks[key].exception_blame = scheduler.tasks[culprit]
    scheduler.transitions({key: "erred"}, f"multigpu-input-failed-{time.time()}")


_PROMPT_SECONDS = 5e-4


class PromptMessages(SchedulerPlugin):
    """Dask holds messages back for 2 to 10 ms to batch them, which a short call pays many times."""

    name = "multigpu-prompt-messages"

    def start(self, scheduler: Scheduler) -> None:
        for stream in (*scheduler.stream_comms.values(), *scheduler.client_comms.values()):
            stream.interval = _PROMPT_SECONDS

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.start(scheduler)


def send_promptly(client: Client) -> None:
    """Shorten the waits between a client, its scheduler and the workers."""
    client.scheduler_comm.interval = _PROMPT_SECONDS
    client.register_plugin(PromptMessages())
