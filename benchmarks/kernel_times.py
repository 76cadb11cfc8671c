"""What the projection is built from: the times of the panels' kernels, and Dask's latencies."""

from __future__ import annotations

import time
from collections.abc import Iterator

import cupy

from benchmarks.harness import measure, workers_on_one_gpu
from benchmarks.matrices import Matrix
from multigpu.backend.select import cuda_backend
from multigpu.dense.cholesky import CHOLESKY
from multigpu.dense.columns import Column, copied
from multigpu.dense.lu import PIVOTED_LU
from multigpu.dense.schedule import Method
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.plan import Plan

HEIGHTS = {
    2048: (2048, 4096, 16384, 49152, 131072),
    4096: (4096, 8192, 49152, 131072),
    8192: (8192,),
}
_SUSTAINED_FLOPS = 1.5e13
"""A GPU under steady load is slower than in a single call."""


def _kernels(method: Method, width: int, height: int) -> dict:
    backend = cuda_backend()
    given = copied(backend, Matrix(width, height + width, method is CHOLESKY).whole().T)
    if method is CHOLESKY:
        given[cupy.arange(width), cupy.arange(width)] += width
    panel, other = Column(0, 0, copied(backend, given[:height])), Column(width, 0, given.copy("F"))
    factoring = measure(
        lambda: method.factor_panel(backend, panel),
        before=lambda: backend.copy(given[:height], out=panel.data),
        repeats=3,
    )
    # To a column that has this height under the panel's diagonal block.
    panel = Column(0, 0, given)
    method.factor_panel(backend, panel)
    count = max(3, int(_SUSTAINED_FLOPS / (2 * max(height, 16384) * width**2)))
    applying = measure(
        lambda: [method.apply_panel(backend, panel, other) for _ in range(count)],
        repeats=1,
        warmed=True,
    )
    times = {"factor": factoring.median, "apply": applying.median / count}
    return {"method": method.name, "width": width, "height": height, **times}


def _nothing(backend: object, *earlier: object) -> None:
    return None


def _seconds(executor: ClusterExecutor, count: int, stride: int, *, chained: bool) -> float:
    def build(plan: Plan) -> None:
        handles: list = []
        for i in range(count):
            earlier = handles[-1:] if chained else []
            handles.append(plan.call(_nothing, *earlier, on=plan.workers[i * stride % 2]))
        plan.finish(handles)

    return measure(
        lambda: executor.run("nothing", build), repeats=5, before=lambda: time.sleep(0.05)
    ).median


def in_process() -> Iterator[dict]:
    for method in (CHOLESKY, PIVOTED_LU):
        for width, heights in HEIGHTS.items():
            yield from (_kernels(method, width, height) for height in heights)
    with workers_on_one_gpu(2) as cluster:
        executor = ClusterExecutor(cluster._workers)
        plan = _seconds(executor, 1, 0, chained=True)
        yield {
            "plan": plan,
            "same worker": (_seconds(executor, 41, 0, chained=True) - plan) / 40,
            "other worker": (_seconds(executor, 41, 1, chained=True) - plan) / 40,
            "scheduler": (_seconds(executor, 201, 1, chained=False) - plan) / 200,
        }
