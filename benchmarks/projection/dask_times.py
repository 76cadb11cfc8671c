"""Dask's fixed cost for a dense call, and the latency of a message, measured on CPU workers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import multigpu as mg
from benchmarks.harness import measure
from multigpu.dense.context import Context
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.run import Output
from multigpu.runtime.execution.cluster_executor import ClusterExecutor

WORKERS = 1, 2, 4, 8
_MESSAGES = 100


def _nothing(grid: Grid) -> Output:
    return Output(keep=[])


def _back_and_forth(grid: Grid) -> Output:
    flag = grid.world.allreduce(np.zeros(1))
    start = time.perf_counter()
    for turn in range(_MESSAGES):
        grid.world.broadcast(flag, turn % 2)
    return Output(note=(time.perf_counter() - start) / _MESSAGES)


def measurements() -> Iterator[dict]:
    with mg.start(max(WORKERS), backend="cpu") as cluster:
        # With a block of 1, a call takes as many workers as its matrix has columns.
        context = Context(ClusterExecutor(cluster._workers), np.dtype(float), block=1)
        for count in WORKERS:
            cost = Cost((count, count), 1, 0)
            call = partial(context.run, "nothing", _nothing, cost=cost, keep=True)
            timing = measure(call, repeats=7, before=partial(time.sleep, 0.03))
            yield {"workers": count, "seconds": timing.median}
        latency = context.run("nothing", _back_and_forth, cost=Cost((2, 2), 1, 0)).note
        yield {"call": "message", "seconds": latency}
