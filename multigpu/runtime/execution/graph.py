"""Plans that are recorded as a Dask graph, and run on the workers."""

from __future__ import annotations

import itertools
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
import numpy as np
from dask import delayed, is_dask_collection
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, List, Task, TaskRef
from distributed import Future

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import CPU
from multigpu.errors import WorkerLostError
from multigpu.runtime.cluster.plugin import ask, run_task
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.loans import Loan
from multigpu.runtime.data.memory_checks import check_room_to_compute
from multigpu.runtime.data.operands import is_dask, is_stored
from multigpu.runtime.execution.cost_model import Device
from multigpu.runtime.execution.placement import Resources
from multigpu.runtime.execution.plan import CHECKED_BYTES, CLIENT, Chunks, Handle, Source, grid
from multigpu.runtime.execution.ranks import Rank, loop
from multigpu.runtime.execution.supervisor import (
    ANNOTATION,
    FIXED,
    MOVABLE,
    acquire_gang_lock,
    release_gang_lock,
    submitting,
)
from multigpu.runtime.monitoring.activity import Operation, current
from multigpu.runtime.monitoring.formatting import device_of
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Work, named, task_name

_ATTEMPTS = 3
_LOOP_PRIORITY = 10**9
EMBEDDED_BYTES = 2**22
"""Up to this much of the caller's data goes into the graph, where it outlives any worker."""


def resources_of(team: Workers) -> Resources:
    """Describe the workers that new work goes to."""
    workers, chosen = team.placement(), team.chosen.get()
    devices = {
        address: Device(*device_of(worker), worker.get("domain", ""))
        for address, worker in team.known.items()
    }
    offered = {address: devices.get(address, Device()) for address in workers}
    return Resources(team.backend, offered, team.capacity(workers), chosen.grid if chosen else None)


class GraphPlan:
    def __init__(self, team: Workers, operation: str) -> None:
        self.resources = resources_of(team)
        self.workers: Sequence[str] = list(self.resources.devices)
        self.backend_name, self.capacity = team.backend, self.resources.capacity
        self.near, self.wait = team.near, team.watchdog.wait
        self._team, self._client, self._operation = team, team.client, operation
        self._token = uuid.uuid4().hex
        self._whole = current.get() or Operation(operation)
        self._label = Label(operation, self._whole.id, self._token)
        self._tasks: dict[object, Task] = {}
        self._notes: dict[str, dict[object, Any]] = {"workers": {}, "priority": {}, ANNOTATION: {}}
        self._embedded, self._serial, self._lock_holder = 0, itertools.count(), ""
        self._inputs: list[Future] = []
        self._outputs: list[Future] = []
        self._loans: list[Loan] = []

    def source(self, array: Array) -> Source:
        if not is_dask(array):
            return Source.whole(array, CLIENT)
        check_room_to_compute(self, array)
        (futures,) = self.persist(array)
        blocks = zip(futures, self.holders(futures), strict=True)
        return Source(array.chunks, dict(zip(grid(array.chunks), blocks, strict=True)))

    def persist(self, *arrays: Array) -> list[list[Future]]:
        """The futures of each Dask array's chunks, in C order. One graph makes those missing."""
        lazy = {i: x for i, x in enumerate(arrays) if not is_stored(x)}
        with submitting():
            made = dict(
                zip(lazy, self._client.persist(list(lazy.values())) if lazy else (), strict=True)
            )
        stored = [made.get(i, x) for i, x in enumerate(arrays)]
        futures = [[x.dask[x.name, *place] for place in grid(x.chunks)] for x in stored]
        self._inputs += [future for i in lazy for future in futures[i]]
        return futures

    def compute(self, values: Sequence[Any]) -> list[Handle]:
        lazy = {i: x for i, x in enumerate(values) if not isinstance(x, Future)}
        wrapped = [
            x if is_dask_collection(x) else delayed(x, traverse=False) for x in lazy.values()
        ]
        with submitting():
            made = dict(zip(lazy, self._client.compute(wrapped), strict=True))
        self._inputs += made.values()
        return [made.get(i, x) for i, x in enumerate(values)]

    def send(self, value: object, *, to: str) -> Handle:
        if (size := sizeof(value)) + self._embedded <= EMBEDDED_BYTES:
            self._embedded += size
            return DataNode(None, value)
        if to in self.near:
            buffers = list[pickle.PickleBuffer]()
            stream = pickle.PickleBuffer(pickle.dumps(value, 5, buffer_callback=buffers.append))
            lent = [self.loan_of(np.frombuffer(x.raw(), "B")) for x in (stream, *buffers)]
            key = self.call(_received, lent, on=to, work=None, movable=True).key
            self._inputs += self._submit({key: self._tasks.pop(key)}, [key])
        else:
            scatter = partial(self._client.scatter, [value], [to], hash=False)
            self._inputs += self._team.watchdog.call(scatter, [to])
        return self._inputs[-1]

    def lend(self, x: Array, *, to: str) -> Array:
        fits = x.nbytes + self._embedded <= EMBEDDED_BYTES
        return x if fits or to not in self.near else self.loan_of(x)

    def loan_of(self, x: Array) -> Loan:
        """Let the workers on this host read and write a host array, until the plan is closed."""
        self._loans.append(Loan.of(x))
        return self._loans[-1]

    def holders(self, stored: Sequence[Handle]) -> list[str]:
        for _ in range(_ATTEMPTS):
            self._team.watchdog.wait(stored)
            who_has = self._team.watchdog.call(lambda: self._client.who_has(stored))
            if all(who_has.get(future.key) for future in stored):
                return [min(who_has[future.key]) for future in stored]
            time.sleep(0.1)  # The news of a loss is on its way.
        raise WorkerLostError("an operand is not on this cluster; send it again with mg.asarray")

    def reserve(self, needs: Mapping[str, int], at_once: int | None = None) -> bool:
        asked = [worker for worker, need in needs.items() if need > CHECKED_BYTES]
        deadline = time.monotonic() + 1  # What the caller has just dropped is still being freed.
        roomy = max(needs.values(), default=0) <= self.capacity
        while asked:
            for worker, budget in self._team.run(ask, "memory_budget", on=asked).items():
                if not (refusal := budget.refusal(needs[worker], at_once, f"worker {worker}")):
                    roomy &= needs[worker] <= budget.free
                    asked.remove(worker)
                elif time.monotonic() > deadline:
                    raise refusal
            time.sleep(0.02 * bool(asked))
        return roomy

    def call(
        self,
        function: Callable[..., Any],
        *args: object,
        on: str,
        work: Work | None = NO_WORK,
        priority: int = 0,
        movable: bool = False,
    ) -> Handle:
        key = f"{self._operation}-{task_name(function)}-{self._token}", next(self._serial)
        self._tasks[key] = Task(key, run_task, self._label, work, function, *map(_node, args))
        self._whole.planned += work.flops if work else 0
        self._notes["workers"][key] = [on]
        self._notes["priority"][key] = priority
        self._notes[ANNOTATION][key] = MOVABLE if movable else FIXED
        return TaskRef(key)

    def loop(
        self,
        function: Callable[..., Any],
        args: Mapping[str, Sequence[object]],
        work: Work | None = NO_WORK,
    ) -> list[Handle]:
        job, watchdog = uuid.uuid4().hex, self._team.watchdog
        if len(args) > 1:
            self._inputs += self.stage([TaskRef(key) for key in self._tasks])
            self._lock_holder = job
            watchdog.call(
                lambda: self._client.run_on_scheduler(acquire_gang_lock, job, self._client.id)
            )
        devices = {address: device_of(worker) for address, worker in self._team.known.items()}
        crowded = {host for (host, _), count in Counter(devices.values()).items() if count > 1}
        apart = len({devices.get(worker) for worker in args}) == len(args)
        by_nccl = self.backend_name == "cuda" and len(args) > 1
        by_nccl &= apart or bool(dask.config.get("multigpu.nccl", False))
        handles = []
        for number, (worker, own) in enumerate(args.items()):
            shares = worker in devices and devices[worker][0] in crowded
            rank = Rank(self._label, job, tuple(args), number, watchdog.patience, by_nccl, shares)
            handles.append(
                self.call(loop, rank, function, *own, on=worker, work=work, priority=_LOOP_PRIORITY)
            )
        return handles

    def _release_gang_lock(self) -> None:
        if job := self._lock_holder:
            self._team.watchdog.tell_scheduler(release_gang_lock, job)
            self._lock_holder = ""

    def inline(self, function: Callable[..., Any], *args: object) -> Handle:
        return Task(None, function, *map(_node, args))

    def as_chunks(self, handles: Sequence[Handle], chunks: Chunks) -> list[Handle]:
        # Under any other keys, each use of the array would pay for an alias task on each chunk.
        name = f"{self._operation}-{uuid.uuid4().hex}"
        keys = [(name, *place) for place in grid(chunks)]
        for handle, key in zip(handles, keys, strict=True):
            task = self._tasks.pop(handle.key)
            self._tasks[key] = Task(key, task.func, *task.args)
            for values in self._notes.values():
                values[key] = values.pop(handle.key)
        return [TaskRef(key) for key in keys]

    def finish(self, handles: Sequence[Handle]) -> list[Handle]:
        if not handles:
            return []
        futures = self._submit(self._tasks, [handle.key for handle in handles])
        self._outputs += futures
        # A rank that never starts must not keep the others waiting.
        self._team.watchdog.wait(futures, eagerly=bool(self._lock_holder))
        self._release_gang_lock()
        return futures

    def _submit(self, tasks: dict[object, Task], keys: list[object]) -> list[Future]:
        # Submitted as it is: the array optimizer would drop the annotations.
        annotations = {name: values.get for name, values in self._notes.items()}
        layer = MaterializedLayer(tasks, annotations=annotations)
        graph = HighLevelGraph({self._token: layer}, {self._token: set()})
        with submitting():
            return list(self._client.get(graph, keys, sync=False))

    def stage(self, handles: Sequence[Handle]) -> list[Handle]:
        futures = self.finish(handles)
        self._tasks = {}
        return futures

    def fetch(self, stored: Sequence[Handle]) -> list[Any]:
        return self._team.watchdog.gather(stored)

    def close(self, *, failed: bool) -> None:
        """Releasing a future cancels whatever only it still needs."""
        for future in self._inputs + (self._outputs if failed else []):
            future.release()
        self._inputs, self._outputs = [], []
        while self._loans:
            self._loans.pop().end()
        self._release_gang_lock()


@named("receive")
def _received(backend: Backend, frames: list[Loan]) -> Any:
    stream, *buffers = (frame.read(CPU) for frame in frames)
    return pickle.loads(stream, buffers=buffers)


def _node(value: object) -> object:
    if isinstance(value, Future):
        return TaskRef(value.key)
    if isinstance(value, list) and any(isinstance(v, GraphNode | TaskRef) for v in value):
        return List(*map(_node, value))
    return value
