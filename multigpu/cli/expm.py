"""`multigpu expm`: the exponentials of a stack, from file to file."""

from __future__ import annotations

import math
from argparse import Namespace

import multigpu as mg
from multigpu.backend.protocol import Array, Backend
from multigpu.backend.reducing import all_finite, along
from multigpu.backend.select import to_host
from multigpu.cli import inputs
from multigpu.cli.job import Job, Results, warn
from multigpu.cli.workers import cluster_for
from multigpu.dense.checks import check_matrix
from multigpu.files.blocks import Notes, Watch
from multigpu.runtime.data.operands import common_dtype, is_dask
from multigpu.runtime.data.regions import Region
from multigpu.runtime.monitoring.formatting import counted


def run(arguments: Namespace) -> None:
    job = Job(arguments, ["a"], ["chunk_size", "decimal"])
    a = inputs.read(arguments.a, arguments, whole=lambda ndim: (-2, -1) if ndim > 2 else ())
    check_matrix(a, None, square=True, stack=True)
    job.check_shape(a.shape)
    a, dtype, count = inputs.dense(a, arguments.a), common_dtype(a), math.prod(a.shape[:-2])

    def summarize(notes: list[Notes]) -> Results:
        return {"not_finite": min(count, sum(note["not_finite"] for note in notes))}

    with cluster_for(arguments) as cluster:
        if (results := job.begin(cluster, streams=a.ndim > 2)) is None:
            x = mg.expm(a if is_dask(a) else mg.asarray(a))
            results = job.write(x, summarize, Watch(_count_not_finite))
    if spoiled := results["not_finite"]:
        warn(f"{counted(spoiled, 'result')} of {count:,} overflowed, or came from NaN or infinity")
    n = a.shape[-1]
    did = f"exponentiated {count:,} of {n} x {n} {dtype}"
    job.report({**job.extent(a.shape, dtype), **results}, did)


def _count_not_finite(backend: Backend, region: Region, x: Array) -> Notes:
    if all_finite(x):
        return {"not_finite": 0}
    finite = along("all", backend.xp.isfinite(x).reshape(-1, math.prod(x.shape[-2:])), 1)
    return {"not_finite": int((~to_host(finite)).sum())}
