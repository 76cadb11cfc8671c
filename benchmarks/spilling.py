"""What it costs to factor a matrix on a worker that may store only half of it."""

from __future__ import annotations

from collections.abc import Iterator

import multigpu as mg
from benchmarks.harness import Timing, measure, row, settle, workers_on_one_gpu
from benchmarks.matrices import definite, right_hand_side

N = 16384


def _timings(limit: int | str) -> dict[str, Timing]:
    matrix, b = definite(N), right_hand_side(N)
    with workers_on_one_gpu(1, device_memory_limit=limit):
        a = matrix.on_workers()
        return {
            factor.__name__: measure(
                lambda factor=factor: factor(a),
                lambda f: matrix.backward_error(f.solve(b)),
                repeats=1,
                before=settle,
            )
            for factor in (mg.Cholesky, mg.LU, mg.QR)
        }


def through_dask() -> Iterator[dict]:
    roomy, spilling = _timings("auto"), _timings(8 * N * N // 2)
    for name, timing in spilling.items():
        yield row(f"{name}, n={N}, limit of 1 GiB", timing, "itself with room", roomy[name])
