"""What the steps of one operation share: where they run, in which dtype, and in what blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from multigpu.backend.protocol import Array, DType
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.data.regions import even_sizes
from multigpu.runtime.execution.executor import Executor, executor_of
from multigpu.runtime.execution.plan import Plan, Result
from multigpu.runtime.layout import Layout, chunk_count, default_width
from multigpu.runtime.monitoring.telemetry import flops_in

LOPSIDED = 8
"""From this ratio of its sides, a matrix is cut along the longer one alone."""
WORTH_SPREADING = 2**22


class Setting(NamedTuple):
    executor: Executor
    dtype: DType
    block: int | None = None

    @classmethod
    def of(cls, *operands: Array, block: int | None) -> Setting:
        return cls(executor_of(*operands), common_dtype(*operands), block)

    def run(self, operation: str, steps: Callable[[], Result], flops: float) -> Result:
        """Steps that each run a plan. If a worker is lost, all start again from their inputs.

        `flops` is a rough count for real arithmetic, by which to show progress.
        """
        return self.executor.run(operation, lambda plan: steps(), flops_in(self.dtype, flops))

    def over_all_workers(self, n: int) -> Setting:
        """With a block that gives every worker some columns of n."""
        backend, (workers, _) = self.executor.backend_name, self.executor.resources()
        width = min(default_width(backend, n, workers), -(-n // (2 * workers)))
        return self._replace(block=self.block or width)

    def columns(self, plan: Plan, shape: tuple[int, int]) -> Layout:
        """The block columns of a new matrix, which is not empty."""
        rows, columns = shape
        if columns < LOPSIDED * rows or rows > (self.block or rows):
            return Layout.choose(shape, plan.backend_name, plan.workers, self.block)
        nbytes = math.prod(shape) * self.dtype.itemsize
        count = chunk_count(nbytes, plan.backend_name, len(plan.workers))
        widths = even_sizes(columns, count if self.block or nbytes > WORTH_SPREADING else 1)
        return Layout(shape, (0, *accumulate(widths)), tuple(plan.workers))
