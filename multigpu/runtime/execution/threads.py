"""Threads of this process as the ranks of a grid, so that tests run any grid in milliseconds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from multigpu.backend.protocol import Array, Backend
from multigpu.errors import is_agreed
from multigpu.runtime.comm.communicator import Communicator, GridShape
from multigpu.runtime.comm.mailbox import Mailbox
from multigpu.runtime.comm.messages import MessageTransport
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.execution.cost_model import Device
from multigpu.runtime.execution.immediate import (
    ImmediatePlan,
    ProcessExecutor,
    local_recorder,
)
from multigpu.runtime.execution.placement import Resources
from multigpu.runtime.execution.plan import CLIENT, UNLIMITED, Handle, Source
from multigpu.runtime.monitoring.progress import Progress
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Work

_PATIENCE = 60


@dataclass(frozen=True)
class ThreadExecutor(ProcessExecutor):
    """Each rank has a backend of its own, and so on a GPU its own streams."""

    backends: Sequence[Backend] = ()
    grid: GridShape = (1, 1)
    capacity: int = UNLIMITED
    received: list[int] = field(default_factory=list)
    """The bytes that each rank received in the latest run."""

    def resources(self) -> Resources:
        devices = {f"rank {rank}": Device() for rank in range(len(self.backends))}
        return Resources(self.backend.name, devices, self.capacity, self.grid)

    def plan(self, operation: str) -> ImmediatePlan:
        return _ThreadPlan(self, operation)


chosen: ContextVar[ThreadExecutor | None] = ContextVar("thread ranks", default=None)


@contextmanager
def thread_ranks(
    grid: GridShape, backend_at: Callable[[int], Backend], capacity: int = UNLIMITED
) -> Iterator[ThreadExecutor]:
    """Run the dense work on Dask arrays inside the block on a grid of threads.

    The caller works with ``backend_at(0)``, and rank r with ``backend_at(r + 1)``.
    """
    own, *backends = map(backend_at, range(1 + grid[0] * grid[1]))
    token = chosen.set(executor := ThreadExecutor(own, True, backends, grid, capacity))
    try:
        yield executor
    finally:
        chosen.reset(token)


class _ThreadPlan(ImmediatePlan):
    def __init__(self, executor: ThreadExecutor, operation: str) -> None:
        super().__init__(executor, operation)
        self._executor = executor

    def source(self, array: Array) -> Source:
        """Chunks are dealt to the ranks in turn."""
        if not is_dask(array):
            return Source.whole(array, CLIENT)
        source, count = super().source(array), len(self.workers)
        blocks = enumerate(source.blocks.items())
        return Source(
            source.chunks, {at: (x, self.workers[i % count]) for i, (at, (x, _)) in blocks}
        )

    def reserve(self, needs: Mapping[str, int], at_once: int | None = None) -> bool:
        return max(needs.values(), default=0) <= self.capacity

    def loop(
        self,
        function: Callable[..., Any],
        args: Mapping[str, Sequence[object]],
        work: Work | None = NO_WORK,
    ) -> list[Handle]:
        members, boxes = tuple(range(len(args))), [Mailbox() for _ in args]
        recorder, errors = local_recorder.get(), list[BaseException]()
        received = self._executor.received
        received[:] = [0] * len(args)

        def run(rank: int, own: Sequence[object]) -> Any:
            def post(peer: int, topic: Any, message: Any) -> None:
                boxes[peer].deliver(rank, topic, message)

            backend, box = self._executor.backends[rank], boxes[rank]
            label = Label(self._operation)
            progress = Progress(recorder, label, list(args), lambda: box.error, _PATIENCE)
            transport = MessageTransport(backend, rank, box, post, progress)
            communicator = Communicator(transport, members, rank, progress)
            try:
                with backend.task():
                    with backend.stream("main"):
                        result = function(backend, communicator, *own)
                    backend.synchronize()
                return result
            except BaseException as error:
                errors.append(error)
                for peer in () if is_agreed(error) else members:
                    post(peer, "error", error)
            finally:
                received[rank] = progress.received.total()

        self.backend.record().wait()
        with ThreadPoolExecutor(len(args)) as threads:
            results = list(threads.map(run, members, args.values()))
        if errors:
            del errors[1:]  # Their tracebacks refer to this list.
            raise errors.pop()
        return results
