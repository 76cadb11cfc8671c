"""A cluster as the place where plans run, and run again if a worker is lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from distributed import futures_of

from multigpu.backend.protocol import Array, BackendName, DType
from multigpu.backend.select import cuda_backend, has_gpu
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.gpu_array import wrapped
from multigpu.runtime.execution.graph import GraphPlan, resources_of
from multigpu.runtime.execution.immediate import dask_array
from multigpu.runtime.execution.placement import Resources
from multigpu.runtime.execution.plan import Chunks, Handle, Plan, Result
from multigpu.runtime.execution.retry import run_operation
from multigpu.runtime.monitoring.results import held_by_workers, with_display


@dataclass(frozen=True)
class ClusterExecutor:
    team: Workers
    as_dask: ClassVar[Literal[True]] = True
    backend: ClassVar[None] = None

    @property
    def backend_name(self) -> BackendName:
        return self.team.backend

    def resources(self) -> Resources:
        return resources_of(self.team)

    def run(self, operation: str, build: Callable[[Plan], Result], flops: float = 0) -> Result:
        """`flops` is an estimate, for an operation whose steps make plans of their own."""
        return self.run_graph(operation, build, flops)

    def run_graph(
        self, operation: str, build: Callable[[GraphPlan], Result], flops: float = 0
    ) -> Result:
        return run_operation(self.team, operation, flops, lambda: self._attempt(operation, build))

    def _attempt(self, operation: str, build: Callable[[GraphPlan], Result]) -> Result:
        plan, failed = GraphPlan(self.team, operation), True
        try:
            result, failed = build(plan), False
            return result
        finally:
            plan.close(failed=failed)

    def array(self, stored: Sequence[Handle], chunks: Chunks, dtype: DType) -> Array:
        array = dask_array(stored[0].key[0], stored, chunks, self.meta(len(chunks), dtype))
        return with_display(array, self.team)

    def held(self, values: Sequence[Handle]) -> dict[str, int]:
        """The bytes of these stored results or arrays, by place."""
        return held_by_workers(self.team, futures_of(list(values)))

    def meta(self, ndim: int, dtype: DType) -> Array:
        """An empty array of the chunks' type, or NumPy's on a client that has no GPU."""
        xp = cuda_backend().xp if self.team.backend == "cuda" and has_gpu() else np
        return wrapped(xp.empty((0,) * ndim, dtype))

    def release(self, stored: Sequence[Handle]) -> None:
        for future in stored:
            future.release()
