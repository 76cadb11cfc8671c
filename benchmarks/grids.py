"""Cholesky, LU and eigh in float64 on a grid of workers, beside cuSOLVERMp on the same grid.

Our time is that of the whole call, with Dask's scheduling and the copy of the input. The peer's is
that of its factorization alone, in place.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import dask

import multigpu as mg
from benchmarks import cusolvermp
from benchmarks.cusolvermp import Case, Grid, Tuned
from benchmarks.harness import Timing, free_gpu_memory, measure, row, settle, workers_on_one_gpu


@dataclass
class Ours(Timing):
    note: str = ""


def ours(
    cluster: mg.Cluster,
    name: str,
    n: int,
    workers: int,
    grid: Grid | None,
    block: int | None = None,
) -> tuple[Ours, Grid]:
    """Time a factorization on the first `workers` workers, and return the grid that it used."""
    matrix, used = cusolvermp.matrix(name, n), []

    def error(factor: Any) -> float:
        used.extend(factor.grid)
        return matrix.error_of_factor(factor)

    with cluster.using(workers, grid=grid):
        a = matrix.on_workers(block)
        factor = partial(getattr(mg, name), a, block=block)
        timing = measure(factor, error, repeats=3, before=settle)
        with mg.trace() as trace:
            factor().close()
    free_gpu_memory()
    loading = trace.to_frame().query("task == 'load'")["seconds"].max()
    note = f"our block is {block or 'the default'}, and loading takes {loading * 1e3:.0f} ms"
    p, q = used
    print(f"our {name}, n={n}, {p}×{q}: {timing.median:.4f} s; {note}", flush=True)
    return Ours(timing.seconds, timing.error, note), (p, q)


def comparison(name: str, n: int, where: str, mine: Ours, theirs: Tuned | None) -> dict:
    flops = n**3 / 3 * (1 if name == "Cholesky" else 2)
    note = f"{mine.note}; {theirs.note if theirs else 'cuSOLVERMp failed'}"
    return row(f"{name}, n={n}, {where}", mine, "cuSOLVERMp", theirs, flops=flops, note=note)


def on_one_gpu(n: int = 16384) -> Iterator[dict]:
    """Four workers take turns on one GPU, so this compares the two on a slow network."""
    cusolvermp.load()
    grid = 2, 2
    with (
        patch.dict(os.environ, cusolvermp.ON_SOCKETS),
        dask.config.set({"multigpu.nccl": True}),
        workers_on_one_gpu(4, stall_timeout=60) as cluster,
    ):
        tried = (ours(cluster, "Cholesky", n, 4, grid, block)[0] for block in (1024, 2048, 4096))
        mine = {
            "Cholesky": min(tried, key=lambda timing: timing.median),
            "LU": ours(cluster, "LU", n, 4, grid)[0],
        }

    cases = [
        Case("Cholesky", n, blocks=(1024, 2048, 512), budget=18),
        Case("LU", n, blocks=(1024, 512, 2048), budget=50),
    ]
    where = "2×2 workers sharing one GPU, over NCCL's sockets"
    for case, theirs in cusolvermp.run(grid, cases, gpus=1, patience=60):
        yield comparison(case.name, n, where, mine[case.name], theirs)


def our_eigh(n: int, grid: Grid) -> Timing:
    from benchmarks.matrices import distance, right_hand_side

    matrix, x = cusolvermp.matrix("eigh", n), right_hand_side(n)

    def error(pair: Any) -> float:
        scaled, rotated = (mg.matmul(pair[1], y) for y in (mg.to_numpy(pair[0]) * x, x))
        return distance(scaled, matrix.times(mg.to_numpy(rotated)))

    with (
        patch.dict(os.environ, cusolvermp.ON_SOCKETS),
        dask.config.set({"multigpu.nccl": True}),
        workers_on_one_gpu(4, stall_timeout=30) as cluster,
        cluster.using(4, grid=grid),
    ):
        mg.eigh(mg.asarray(cusolvermp.matrix("eigh", 32).whole()))
        return measure(partial(mg.eigh, matrix.on_workers()), error, repeats=1, warmed=True)


def eigh_on_one_gpu(n: int = 8192) -> Iterator[dict]:
    """Ours calls the same library, so this shows what is lost on the way to it.

    Ranks that take turns on one GPU need about 40 ms for each column, so each side runs once.
    """
    cusolvermp.load()
    mine = our_eigh(n, grid := (2, 2))
    free_gpu_memory()

    cases = [Case("eigh", 32, (8,), repeats=1), Case("eigh", n, (512,), 1, warmed=True)]
    *_, (_, theirs) = cusolvermp.run(grid, cases, gpus=1, patience=60 + n / 10)
    where = "2×2 workers sharing one GPU, over NCCL's sockets"
    yield row(f"eigh, n={n}, {where}", mine, "cuSOLVERMp", theirs, note="both have blocks of 512")
