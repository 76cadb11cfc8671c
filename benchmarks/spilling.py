"""What it costs to factor a matrix on a worker that may store only half of it."""

from __future__ import annotations

from collections.abc import Iterator

import multigpu as mg
from benchmarks.harness import Timing, measure, peak_bytes, row, settle, workers_on_one_gpu
from benchmarks.matrices import definite, right_hand_side

N = 16384


def _timings(limit: int | str) -> Iterator[tuple[str, Timing, int]]:
    """With the most device memory in use, the input's included."""
    matrix, b = definite(N), right_hand_side(N)
    with workers_on_one_gpu(1, device_memory_limit=limit) as cluster:
        a = matrix.on_workers()
        for factor in (mg.Cholesky, mg.LU, mg.QR):
            factor(definite(N // 4).on_workers(), block=N // 8).close()
            settle()
            held = cluster.snapshot()["workers"][0]["memory"]["used"]
            cluster.client.run(peak_bytes, True)
            timing = measure(
                lambda factor=factor: factor(a),
                lambda f: matrix.backward_error(f.solve(b)),
                repeats=1,
                warmed=limit != "auto",  # The runs with room come first, and compile the kernels.
            )
            yield (
                factor.__name__,
                timing,
                held + max(cluster.client.run(peak_bytes, False).values()),
            )


def through_dask() -> Iterator[dict]:
    roomy = list(_timings("auto"))
    for (name, timing, peak), (_, peer, most) in zip(_timings(8 * N * N // 2), roomy, strict=True):
        note = f"{peak / 2**30:.1f} GiB, against {most / 2**30:.1f}"
        yield row(f"{name}, n={N}, limit of 1 GiB", timing, "itself with room", peer, note=note)
