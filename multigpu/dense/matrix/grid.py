"""One rank's part in a run: its device, its peers, and the record of its tasks."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from multigpu.backend.counting import Counting
from multigpu.backend.protocol import Backend, DType
from multigpu.dense.matrix.distribution import Distribution, Tiling, in_strips
from multigpu.dense.matrix.paging import Pager
from multigpu.errors import agreed
from multigpu.runtime.comm.communicator import Communicator, GridShape
from multigpu.runtime.execution.cost_model import Device
from multigpu.runtime.execution.placement import Demand, Int8Setting, Placement, Resources, place
from multigpu.runtime.execution.plan import UNLIMITED
from multigpu.runtime.monitoring.telemetry import Work


class Grid:
    """Every rank runs the same code on its own `Grid`, and makes the same collective calls.

    New matrices have `dtype` unless they are given another.
    """

    def __init__(
        self,
        backend: Backend,
        communicator: Communicator,
        placement: Placement,
        dtype: DType,
        budget: int | None = None,
    ) -> None:
        self.counter = Counting(backend)
        self.backend, self.pager = cast(Backend, self.counter), Pager(backend, budget)
        self.placement, self.dtype, self.paged = placement, dtype, budget is not None
        self.world = communicator.on_grid(placement.grid)
        self.rank, self.size, self.progress = self.world.rank, self.world.size, self.world.progress
        self.in_flight: list[Any] = []
        """Steps that the device may not have finished, which keep their buffers until it has."""
        self._views, self._in_task = {placement.grid: self.world}, False

    @classmethod
    def alone(
        cls,
        backend: Backend,
        shape: tuple[int, int],
        dtype: DType,
        int8: Int8Setting = False,
        capacity: int = UNLIMITED,
    ) -> Grid:
        """Return one device as a grid, for a task that is not part of a run."""
        resources = Resources(backend.name, {"": Device()}, capacity)
        placement = place(resources, Demand(shape), None)._replace(whole=True, int8=int8)
        return cls(backend, Communicator(), placement, dtype)

    def view(self, shape: GridShape) -> Communicator:
        """Return the ranks as the run's own grid, as one row, or as one column."""
        if shape not in self._views:
            self._views[shape] = self.world.on_grid(shape)
        return self._views[shape]

    def distribution(self, shape: tuple[int, int], *others: Tiling) -> Distribution:
        """Return the usual distribution of a new matrix."""
        placement = self.placement
        if placement.whole:
            return Distribution.on_rank(shape, 0, 1)
        strips = in_strips(placement, shape, self.dtype, others)
        return strips or Distribution.cyclic(shape, placement.block, placement.grid)

    @contextmanager
    def task(
        self, operation: str, name: str, step: int | None = None, nbytes: int = 0
    ) -> Iterator[None]:
        """Show the enclosed work in traces and in the progress, and stop here if cancelled.

        A task inside another is part of that one, and a task that did nothing is left out.
        """
        progress = self.progress
        if self._in_task or not progress.recorder:
            yield
            progress.check()
            return
        started, flops, before = time.time(), self.counter.flops, progress.received.copy()
        self._in_task, in_integers = True, self.counter.int8_flops
        try:
            with self.backend.timer() as timer:
                yield
        finally:
            self._in_task = False
        received = {progress.workers[rank]: n for rank, n in (progress.received - before).items()}
        work = Work(step, self.counter.flops - flops, nbytes or sum(received.values()))
        work = work._replace(int8_flops=self.counter.int8_flops - in_integers)
        if work.flops or work.bytes:
            label = progress.label._replace(operation=operation)
            progress.recorder.add(label, name, started, work, timer, received)
        progress.report()

    def failure(self, error: Exception) -> Exception:
        """Prepare an error that every rank is about to raise, so that no collective is cut off."""
        self.backend.synchronize()
        self.in_flight.clear()
        return agreed(error)
