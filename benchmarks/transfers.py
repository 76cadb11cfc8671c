"""Work that starts and ends in NumPy, on workers, beside CuPy in this process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import multigpu as mg
from benchmarks.harness import free_gpu_memory, measure, row, settle, workers_on_one_gpu
from benchmarks.matrices import Matrix, right_hand_side

N, SMALL = 16384, 512


def _on_workers(a: Any, b: Any) -> Any:
    return mg.to_numpy(mg.solve(mg.asarray(a), b))


def _by_cupy(a: Any, b: Any) -> Any:
    return cupy.linalg.solve(cupy.asarray(a), cupy.asarray(b)).get()


def _moves(a: Any, where: str, repeats: int, **options: Any) -> Iterator[dict]:
    """The error is the share of the entries that differ."""

    def wrong(x: Any) -> float:
        there = cupy.asarray(x if isinstance(x, np.ndarray | cupy.ndarray) else mg.to_numpy(x))
        return int(cupy.count_nonzero(there != cupy.asarray(a))) / a.size

    timed = partial(measure, error=wrong, repeats=repeats, before=settle)
    pairs = (
        ("asarray", partial(mg.asarray, a, **options), "cupy.asarray", partial(cupy.asarray, a)),
        ("to_numpy", partial(mg.to_numpy, mg.asarray(a, **options)), ".get()", cupy.asarray(a).get),
    )
    for name, ours, peer, theirs in pairs:
        own, other = timed(ours), timed(theirs)
        rates = " against ".join(f"{a.nbytes / x.median / 1e9:.1f}" for x in (own, other))
        yield row(f"{name}, 2 GiB, {where}", own, peer, other, note=f"{rates} GB/s")


def through_dask() -> Iterator[dict]:
    large = Matrix(N, N).whole().get()
    with workers_on_one_gpu(1) as cluster:
        yield from _moves(large, "1 worker", 5)
        for n, repeats in ((N, 5), (SMALL, 30)):
            matrix, b = Matrix(n, n), right_hand_side(n)
            a = large if n == N else matrix.whole().get()
            timed = partial(measure, error=matrix.backward_error, repeats=repeats)
            ours, theirs = (timed(partial(f, a, b)) for f in (_on_workers, _by_cupy))
            yield row(f"solve, n={n}, from NumPy to NumPy", ours, "CuPy", theirs)
        ours = timed(partial(mg.solve, mg.asarray(a), mg.asarray(b)))
        theirs = timed(partial(cupy.linalg.solve, cupy.asarray(a), cupy.asarray(b)))
        yield row(f"solve, n={SMALL}, on the worker", ours, "CuPy", theirs)
        cluster._workers.near = set()
        yield from _moves(large, "as to another host", 1)
    free_gpu_memory()
    with workers_on_one_gpu(4):
        yield from _moves(large, "4 workers sharing the GPU", 5, chunks=(N // 4, N))
