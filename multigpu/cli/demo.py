"""`multigpu demo`: each family of solvers at work on a problem sized to the machine."""

from __future__ import annotations

import json
import math
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

import multigpu as mg
from multigpu.cli import problems
from multigpu.cli.problems import Problem
from multigpu.cli.workers import cluster_for, describe

_LARGEST_RESIDUAL = 1e-11


def _sizes(cluster: mg.Cluster, workers: int) -> dict[Callable[[int, int], Problem], int]:
    free = workers * min(worker["memory"]["free"] for worker in cluster.snapshot()["workers"])
    order, entries = (32768, 2**27) if cluster.backend == "cuda" else (6144, 2**23)
    order, entries = min(order, math.isqrt(free // 40)), min(entries, free // 100)
    return {
        problems.gaussian_process: max(order // 256, 1) * 256,
        problems.markov_chains: max(entries // 64, 256),
        problems.heat_equation: max(entries // 256, 256),
    }


def _measure(cluster: mg.Cluster, problem: Problem) -> dict[str, Any]:
    def seen() -> list[dict[str, Any]]:
        return [t for t in cluster.snapshot()["tasks"] if t["operation"] == problem.operation]

    earlier = {(task["worker"], task["started"]) for task in seen()}
    start = time.perf_counter()
    answer = problem.solve()
    seconds = time.perf_counter() - start
    flops = Counter[str]()
    for task in seen():
        if (task["worker"], task["started"]) not in earlier:
            flops[task["worker"]] += task["flops"]
    return {
        "problem": problem.title,
        "seconds": seconds,
        "rate": problem.amount / seconds,
        "unit": f"{problem.unit}/s",
        "residual": problem.residual(answer),
        "shares": {d["worker"]: flops[d["worker"]] / (flops.total() or 1) for d in cluster.devices},
    }


def _show(result: dict[str, Any]) -> None:
    power = min(max(int(math.log10(result["rate"]) // 3), 0), 5)
    rate = f"{result['rate'] / 1000**power:.3g} {' kMGTP'[power]}".rstrip()
    space = "" if result["unit"] == "FLOP/s" and power else " "
    print(f"\n{result['problem']}")
    print(f"  time      {result['seconds']:.3g} s")
    print(f"  rate      {rate}{space}{result['unit']}")
    print(f"  residual  {result['residual']:.1e}")
    shares = (f"worker {name}: {share:.0%}" for name, share in result["shares"].items())
    print(f"  shares    {', '.join(shares)}", flush=True)


def run(arguments: Namespace) -> None:
    results = []
    with cluster_for(arguments) as cluster:
        workers, where = arguments.workers or len(cluster.devices), describe(cluster)
        if not arguments.json:
            print(f"multigpu {mg.__version__}: {where}", flush=True)
        for make, size in _sizes(cluster, workers).items():
            make(256, workers).solve()  # compiles the kernels and loads the libraries
            results.append(_measure(cluster, make(size, workers)))
            if not arguments.json:
                _show(results[-1])
    if arguments.json:
        print(json.dumps({"workers": where, "problems": results}))
    for result in results:
        if not result["residual"] <= _LARGEST_RESIDUAL:
            raise np.linalg.LinAlgError(f"wrong answer, which is a bug, for: {result['problem']}")
