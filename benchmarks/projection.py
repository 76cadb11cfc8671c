"""The real Cholesky and LU plans, replayed in simulated time on GPUs that are not at hand.

A worker runs one task at a time. A GPU runs one block column's kernels at a time, panels first. A
worker sends one panel at a time, and the scheduler handles one task at a time. Workers that share a
GPU take turns on it, whatever their streams' priorities.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import simpy

from benchmarks.harness import RESULTS
from multigpu.dense.cholesky import CHOLESKY
from multigpu.dense.lu import PIVOTED_LU
from multigpu.dense.schedule import Method, factorize
from multigpu.dense.setting import Setting
from multigpu.dense.streaming import STEPS_AHEAD
from multigpu.runtime.execution.plan import UNLIMITED, Source
from multigpu.runtime.layout import Layout

METHODS = {"Cholesky": CHOLESKY, "LU": PIVOTED_LU}
N = 131072
LINKS = {"300 GB/s": 300e9, "25 GB/s": 25e9}
COPY_BYTES_PER_SECOND = 2e12
"""Within one GPU, read and written."""
TIME_SLICE_SECONDS = 2e-3


@dataclass(eq=False)
class Call:
    name: str
    args: tuple
    worker: str
    priority: int
    bytes: int
    done: Any = None
    arrived: dict[str, Any] = field(default_factory=dict)


class RecordingPlan:
    """As much of a `Plan` as a factorization uses, for a matrix that lies in its layout."""

    backend_name, capacity = "cuda", UNLIMITED

    def __init__(self, workers: int) -> None:
        self.workers, self.calls = [str(i) for i in range(workers)], list[Call]()

    def source(self, a: Any) -> Source:
        layout = Layout.choose(a.shape, "cuda", self.workers)
        blocks = {(0, j): (None, layout.owner(j)) for j in range(layout.count)}
        return Source(((len(a),), layout.widths), blocks)

    def call(self, function: Callable, *args: Any, on: str, work: Any, priority: int = 0) -> Call:
        self.calls.append(Call(function.__name__.strip("_"), args, on, priority, work.bytes))
        return self.calls[-1]

    def finish(self, handles: list) -> list:
        return handles

    def _ignored(self, *args: Any, **options: Any) -> bool:
        return True

    reserve = inline = draw = _ignored


class Times(NamedTuple):
    kernels: list[dict]
    latency: dict[str, float]

    @classmethod
    def measured(cls) -> Times:
        *kernels, latency = json.loads((RESULTS / "kernel_times.json").read_text())["rows"]
        return cls(kernels, latency)

    def of(self, method: Method, kind: str, width: int, height: int) -> float:
        """Interpolated in the height, at the nearest width that was measured."""
        rows = [row for row in self.kernels if row["method"] == method.name]
        nearest = min((row["width"] for row in rows), key=lambda own: abs(own - width))
        points = [(row["height"], row[kind]) for row in rows if row["width"] == nearest]
        return float(np.interp(height, *zip(*points, strict=True))) * (width / nearest) ** 2


class Replay:
    """Without a `link`'s bytes per second, the workers share one GPU."""

    def __init__(
        self, method: Method, n: int, workers: int, link: float | None, times: Times
    ) -> None:
        self.method, self.link, self.times, self.env = method, link, times, simpy.Environment()
        plan, a = RecordingPlan(workers), np.broadcast_to(0.0, (n, n))
        self.layout, _ = factorize(plan, Setting(None, a.dtype), method, a, "a")
        self.calls, self.shared = plan.calls, None if link else simpy.Resource(self.env)
        self.threads, self.gpus, self.links = (
            {worker: simpy.PriorityResource(self.env) for worker in plan.workers} for _ in range(3)
        )
        self.scheduler = simpy.PriorityResource(self.env)
        self.ready: dict[int, Any] = {}
        self.backlog: dict[str, list] = {worker: [] for worker in plan.workers}

    def seconds(self) -> float:
        for call in self.calls:
            call.done = self.env.process(self._task(call))
        self.env.run()
        return self.env.now + self.times.latency["plan"]

    def _hold(self, resource: Any, seconds: float, priority: int = 0, after: Any = None) -> Any:
        def holding() -> Iterator:
            if after:
                yield after
            with resource.request(priority) as turn:
                yield turn
                if not (self.shared and resource in self.gpus.values()):
                    yield self.env.timeout(seconds)
                    return
                slices = math.ceil(seconds / TIME_SLICE_SECONDS)
                for _ in range(slices):
                    with self.shared.request() as own:
                        yield own
                        yield self.env.timeout(seconds / slices)

        return self.env.process(holding())

    def _task(self, call: Call) -> Iterator:
        latency, inputs = self.times.latency, [x for x in call.args if isinstance(x, Call)]
        yield self.env.all_of([x.done for x in inputs])
        yield self._hold(self.scheduler, latency["scheduler"], -call.priority)
        yield self.env.timeout(max(0, latency["same worker"] - latency["scheduler"]))
        for panel in (x for x in inputs if x.worker != call.worker):
            if call.worker not in panel.arrived:
                panel.arrived[call.worker] = self.env.process(self._send(panel, call))
            yield panel.arrived[call.worker]
        with self.threads[call.worker].request(-call.priority) as turn:
            yield turn
            yield from getattr(self, f"_{call.name}")(call)

    def _send(self, panel: Call, to: Call) -> Iterator:
        latency, j = self.times.latency, panel.args[3]
        yield self.env.timeout(max(0, latency["other worker"] - latency["same worker"]))
        nbytes = 8 * (self.layout.shape[0] - self.layout.edges[j]) * self.layout.widths[j]
        if self.link:
            yield self._hold(self.links[panel.worker], nbytes / self.link)
        else:
            yield self._hold(self.gpus[to.worker], nbytes / COPY_BYTES_PER_SECOND, -1)

    def _applying(self, k: int, j: int) -> float:
        layout = self.layout
        height = layout.shape[0] - layout.edges[j if self.method is CHOLESKY else k + 1]
        return (
            self.times.of(self.method, "apply", layout.widths[k], height)
            * layout.widths[j]
            / layout.widths[k]
        )

    def _load(self, call: Call) -> Iterator:
        yield self._hold(self.gpus[call.worker], call.bytes / 2 / COPY_BYTES_PER_SECOND)

    def _keep(self, call: Call) -> Iterator:
        yield self.env.timeout(0)

    def _update(self, call: Call) -> Iterator:
        (_, step, _, columns, _), backlog = call.args, self.backlog[call.worker]
        while len(backlog) >= STEPS_AHEAD:
            yield backlog.pop(0)
        for j in columns:
            self.ready[j] = self._hold(
                self.gpus[call.worker], self._applying(step - 1, j), step, self.ready.get(j)
            )
        backlog.append(self.env.all_of([self.ready[j] for j in columns]))

    def _panel(self, call: Call) -> Iterator:
        j, layout = call.args[3], self.layout
        seconds = self.times.of(
            self.method, "factor", layout.widths[j], layout.shape[0] - layout.edges[j]
        )
        seconds += self._applying(j - 1, j) if j else 0
        yield self._hold(self.gpus[call.worker], seconds, -2, self.ready.get(j))


def device() -> str:
    return (
        json.loads((RESULTS / "kernel_times.json").read_text())["machine"]["device"] + ", simulated"
    )


def check() -> Iterator[dict]:
    """Against the runs that were measured."""
    times = Times.measured()
    for run in json.loads((RESULTS / "dense_dask.json").read_text())["rows"]:
        name, *parts = run["work"].split(", ")
        if name in METHODS and len(parts) == 2:
            n, workers = int(parts[0].removeprefix("n=")), int(parts[1].split()[0])
            ratio = (seconds := Replay(METHODS[name], n, workers, None, times).seconds()) / run[
                "median_seconds"
            ]
            both = {
                "measured ms": f"{run['median_seconds'] * 1e3:.0f}",
                "replayed ms": f"{seconds * 1e3:.0f}",
            }
            yield {
                "ratio": ratio,
                "cells": {"work": run["work"], **both, "error": f"{ratio - 1:+.0%}"},
            }


def project() -> Iterator[dict]:
    times = Times.measured()
    for name, method in METHODS.items():
        alone = Replay(method, N, 1, None, times).seconds()
        for title, link in LINKS.items():
            cells = {"work": f"{name}, {title}", "1 GPU": f"{alone:.1f} s"}
            for gpus in (2, 4, 8, 16, 32, 64):
                seconds = Replay(method, N, gpus, link, times).seconds()
                cells[str(gpus)] = f"{seconds:.1f} s, {alone / seconds / gpus:.0%}"
            yield {"cells": cells}
