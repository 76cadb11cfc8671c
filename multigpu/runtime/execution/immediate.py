"""Plans that run in this process, each call at once."""

from __future__ import annotations

import time
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof

from multigpu.backend.protocol import Array, Backend, BackendName, DType
from multigpu.errors import OutOfMemoryError
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.memory_checks import check_room_to_compute
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.execution.cost_model import Device
from multigpu.runtime.execution.placement import Resources
from multigpu.runtime.execution.plan import (
    CHECKED_BYTES,
    UNLIMITED,
    Chunks,
    Handle,
    Plan,
    Result,
    Source,
    grid,
)
from multigpu.runtime.monitoring.progress import Progress
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Recorder, Work, running, task_name

HERE = "this process"

local_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
"""Set while a trace is being taken."""


def recorded(
    recorder: Recorder,
    backend: Backend,
    operation: str,
    work: Work,
    function: Callable[..., Any],
    args: Sequence[object],
) -> Any:
    started, token = time.time(), local_recorder.set(None)  # A task's own plans are part of it.
    try:
        with backend.task(), backend.timer() as timer, running(work) as task:
            result = function(backend, *args)
    finally:
        local_recorder.reset(token)
    recorder.add(Label(operation), task_name(function), started, task.work, timer)
    return result


class ImmediatePlan:
    """A plan with one worker, whose handles are the values themselves."""

    def __init__(self, executor: ProcessExecutor, operation: str) -> None:
        self.backend, self.resources = executor.backend, executor.resources()
        self.workers: Sequence[str] = list(self.resources.devices)
        self.backend_name, self.capacity = self.backend.name, self.resources.capacity
        self._operation = operation

    def source(self, array: Array) -> Source:
        if not is_dask(array):
            return Source.whole(array, HERE)
        check_room_to_compute(self, array)
        blocks = self.compute(list(array.to_delayed().ravel()))
        places = grid(array.chunks)
        return Source(array.chunks, {i: (x, HERE) for i, x in zip(places, blocks, strict=True)})

    def compute(self, values: Sequence[Any]) -> list[Handle]:
        import dask

        # This thread has claimed the GPU, so our lazy tasks would wait for ever in any other.
        scheduler = "sync" if self.backend_name == "cuda" else None
        return list(dask.compute(*values, traverse=False, scheduler=scheduler))

    def send(self, value: object, *, to: str) -> Handle:
        return value

    def lend(self, x: Array, *, to: str) -> Array:
        return x

    def holders(self, stored: Sequence[Handle]) -> list[str]:
        return [HERE] * len(stored)

    def reserve(self, needs: Mapping[str, int], at_once: int | None = None) -> bool:
        needed = needs.get(HERE, 0)
        if needed > CHECKED_BYTES and needed > (free := self.backend.memory().free):
            raise OutOfMemoryError(needed, free, self.backend.describe()["name"])
        return True

    def call(
        self,
        function: Callable[..., Any],
        *args: object,
        on: str,
        work: Work | None = NO_WORK,
        priority: int = 0,
        movable: bool = False,
    ) -> Handle:
        if work and (recorder := local_recorder.get()) is not None:
            return recorded(recorder, self.backend, self._operation, work, function, args)
        return function(self.backend, *args)

    def loop(
        self,
        function: Callable[..., Any],
        args: Mapping[str, Sequence[object]],
        work: Work | None = NO_WORK,
    ) -> list[Handle]:
        progress = Progress(None if work else local_recorder.get(), Label(self._operation), [HERE])
        return [
            self.call(function, Communicator(progress=progress), *args[HERE], on=HERE, work=work)
        ]

    def inline(self, function: Callable[..., Any], *args: object) -> Handle:
        return function(*args)

    def as_chunks(self, handles: Sequence[Handle], chunks: Chunks) -> list[Handle]:
        return list(handles)

    def finish(self, handles: Sequence[Handle]) -> list[Handle]:
        return list(handles)

    stage = finish

    def fetch(self, stored: Sequence[Handle]) -> list[Any]:
        return list(stored)


@dataclass(frozen=True)
class ProcessExecutor:
    """This process. With `as_dask`, results are Dask arrays for the local scheduler."""

    backend: Backend
    as_dask: bool = False

    @property
    def backend_name(self) -> BackendName:
        return self.backend.name

    def resources(self) -> Resources:
        return Resources(self.backend.name, {HERE: Device()}, UNLIMITED)

    def plan(self, operation: str) -> ImmediatePlan:
        return ImmediatePlan(self, operation)

    def run(self, operation: str, build: Callable[[Plan], Result], flops: float = 0) -> Result:
        try:
            with self.backend.task():
                return build(self.plan(operation))
        except BaseException as error:
            # A notebook keeps its last traceback, which would keep the half-made factor.
            traceback.clear_frames(error.__traceback__)
            raise

    def array(self, stored: Sequence[Handle], chunks: Chunks, dtype: DType) -> Array:
        if not self.as_dask:
            (whole,) = stored
            return whole
        return dask_array(
            f"multigpu-{uuid.uuid4().hex}", stored, chunks, self.meta(len(chunks), dtype)
        )

    def held(self, values: Sequence[Handle]) -> dict[str, int]:
        """The bytes of these stored results or arrays, by place."""
        nbytes = sum(x.nbytes if is_dask(x) else sizeof(x) for x in values)
        return {f"{HERE}, on {self.backend.describe()['name']}": nbytes}

    def meta(self, ndim: int, dtype: DType) -> Array:
        with self.backend.task():
            return self.backend.xp.empty((0,) * ndim, dtype)

    def release(self, stored: Sequence[Handle]) -> None:
        """Dropping the handles frees them."""


def dask_array(name: str, blocks: Sequence[Any], chunks: Chunks, meta: Array) -> Array:
    """The Dask array whose chunks, in C order, are these arrays or futures."""
    import dask.array as da

    graph = {(name, *place): block for place, block in zip(grid(chunks), blocks, strict=True)}
    return da.Array(graph, name, chunks, meta=meta)
