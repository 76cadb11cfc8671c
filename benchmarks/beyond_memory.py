"""Factors of matrices that exceed a worker's device memory, beside the same calls with room."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy

import multigpu as mg
from benchmarks.harness import Timing, measure, peak_bytes, row, settle, workers_on_one_gpu
from benchmarks.matrices import Matrix, definite, distance, right_hand_side

LIMIT = 8 * 10**9
_CHUNK = 1024
_CASES = (
    (mg.Cholesky, definite(65536), 1 / 3),
    (mg.LU, Matrix(49152, 49152), 2 / 3),
    (mg.QR, Matrix(49152, 49152), 4 / 3),
)


def _measured(cluster: Any, call: Any, error: Any) -> tuple[Timing, str]:
    """The note has the most device memory in use, and the time of the call that warms up."""
    settle()
    held, starts = cluster.snapshot()["workers"][0]["memory"]["used"], []
    cluster.client.run(peak_bytes, True)

    def before() -> None:
        starts.append(time.perf_counter())
        settle()

    timing = measure(call, error, repeats=2, before=before)
    peak = held + max(cluster.client.run(peak_bytes, False).values())
    return timing, f"{peak / 1e9:.1f} GB; the first call takes {starts[1] - starts[0] - 0.1:.1f} s"


def _timings(limit: int | str) -> Iterator[tuple[str, float, Timing, str]]:
    with workers_on_one_gpu(1, device_memory_limit=limit) as cluster:
        for factor, matrix, cubes in _CASES:
            name, flops, b = factor.__name__, cubes * matrix.rows**3, right_hand_side(matrix.rows)
            factor(definite(4096).on_workers(), block=_CHUNK).close()
            a, error = matrix.on_workers(), matrix.error_of_factor
            yield f"{name}, n={len(b)}", flops, *_measured(cluster, partial(factor, a), error)
            if factor is mg.LU:
                with factor(a) as kept:
                    found = _measured(cluster, partial(kept.solve, b), matrix.backward_error)
                yield f"a solve with that {name}", 2 * len(b) ** 2, *found
            del a
            if factor is mg.Cholesky:
                call = partial(factor, matrix.lazy((len(b), _CHUNK)))
                yield f"{name} of it as a lazy array", flops, *_measured(cluster, call, error)
        matrix = Matrix(32768, 32768)
        a, x = matrix.on_workers(), right_hand_side(matrix.rows)
        expected = matrix.times(matrix.times(x))
        found = _measured(
            cluster, partial(mg.matmul, a, a), lambda c: distance(mg.matmul(c, x), expected)
        )
        yield f"matmul, n={len(x)}", 2 * len(x) ** 3, *found


def through_dask() -> Iterator[dict]:
    roomy = list(_timings("auto"))
    for (work, flops, timing, note), (*_, peer, _) in zip(_timings(LIMIT), roomy, strict=True):
        yield row(work, timing, "itself with room", peer, flops=flops, note=note)


def larger_than_the_gpu() -> Iterator[dict]:
    """One run of a lazy matrix. The host must have room for its factor."""
    total = cupy.cuda.runtime.memGetInfo()[1]
    n = (math.isqrt(total // 8) // 2048 + 1) * 2048
    matrix = Matrix(n, n)
    with workers_on_one_gpu(1):
        mg.LU(definite(4096).on_workers(), block=_CHUNK).close()
        timing = measure(
            partial(mg.LU, matrix.lazy((n, 2048))),
            matrix.error_of_factor,
            repeats=1,
            warmed=True,
        )
    note = f"the matrix has {8 * n * n / 1e9:.1f} GB, and the GPU {total / 1e9:.1f}"
    yield row(f"LU, n={n}", timing, None, None, flops=2 / 3 * n**3, note=note)
