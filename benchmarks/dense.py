"""Cholesky and LU in float64, beside PyTorch's calls of cuSOLVER."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import multigpu as mg
from benchmarks import matrices
from benchmarks.harness import (
    Timing,
    free_gpu_memory,
    measure,
    peak_bytes,
    row,
    settle,
    workers_on_one_gpu,
)
from multigpu.backend.select import cuda_backend
from multigpu.runtime.layout import Layout

FACTORS = {"Cholesky": mg.Cholesky, "LU": mg.LU}
PEERS = {"Cholesky": "torch.linalg.cholesky", "LU": "torch.linalg.lu_factor"}
LARGE = {"Cholesky": 49152, "LU": 32768}


def _matrix(name: str, n: int) -> matrices.Matrix:
    return matrices.definite(n) if name == "Cholesky" else matrices.Matrix(n, n)


def _flops(name: str, n: int) -> float:
    return n**3 / 3 * (1 if name == "Cholesky" else 2)


def _repeats(n: int) -> int:
    return 101 if n <= 2048 else 15 if n <= 8192 else 5 if n <= 16384 else 3


def _ours(name: str, a: Any, **options: Any) -> Timing:
    def error(factor: Any) -> float:
        x = factor.solve(matrices.right_hand_side(len(a)))
        return _matrix(name, len(a)).backward_error(x)

    return measure(lambda: FACTORS[name](a), error, repeats=_repeats(len(a)), **options)


def _theirs(name: str, a: Any) -> Timing:
    import torch

    a, b = torch.from_dlpack(a), torch.as_tensor(matrices.right_hand_side(len(a))).cuda()[:, None]

    def error(f: Any) -> float:
        if name == "LU":
            return _matrix(name, len(a)).backward_error(torch.linalg.lu_solve(*f, b))
        y = torch.linalg.solve_triangular(f, b, upper=False)
        x = torch.linalg.solve_triangular(f.mT, y, upper=True)
        return _matrix(name, len(a)).backward_error(x)

    factor = torch.linalg.lu_factor if name == "LU" else torch.linalg.cholesky
    return measure(lambda: factor(a), error, repeats=_repeats(len(a)))


def in_process() -> Iterator[dict]:
    for name in FACTORS:
        for n in (1024, 2048, 4096, 8192, 16384, 32768):
            a = _matrix(name, n).whole()
            ours, theirs = _ours(name, a), _theirs(name, a)
            yield row(f"{name}, n={n}", ours, PEERS[name], theirs, flops=_flops(name, n))
            del a
            free_gpu_memory()


def _spare_panels(cluster: mg.Cluster, name: str, a: Any) -> float:
    """The most that any worker allocated beyond its columns of the factor, in panels."""
    time.sleep(0.2)
    cluster.client.run(peak_bytes, True)
    with FACTORS[name](a):
        peaks = cluster.client.run(peak_bytes, False)
    n = len(a)
    layout = Layout.choose((n, n), "cuda", sorted(peaks))
    heights = [n - start * (name == "Cholesky") for start in layout.edges]
    shares = layout.needs(lambda j: heights[j] * layout.widths[j]).values()
    # Which worker the dealing starts with depends on the input, so pair them by size.
    pairs = zip(sorted(peaks.values()), sorted(shares), strict=True)
    return max(peak / 8 - share for peak, share in pairs) / (n * layout.widths[0])


def _products() -> dict:
    """The ceiling: the update's product, repeated for as long as a large factorization lasts."""
    m, width, count, backend = 24576, 2048, 250, cuda_backend()
    panel, top, column = (matrices.Matrix(width, k).whole().T for k in (m, width, m))

    def run() -> None:
        for _ in range(count):
            backend.gemm(panel, top, trans_b="C", out=column)

    flops = 2 * count * m * width**2
    return row("cuBLAS products alone", measure(run, repeats=3), None, None, flops=flops)


def through_dask() -> Iterator[dict]:
    yield _products()
    peers = {}
    for name, n in LARGE.items():
        peers[name] = PEERS[name], _theirs(name, _matrix(name, n).whole())
        free_gpu_memory()

    for workers in (1, 2, 4):
        who = "1 worker" if workers == 1 else f"{workers} workers sharing the GPU"
        with workers_on_one_gpu(workers) as cluster:
            for name, n in LARGE.items():
                for tiles in (True, False):
                    lazy = _matrix(name, n).lazy((4096, 4096) if tiles else (n, 2048))
                    a = mg.asarray(lazy, chunks=4096 if tiles else "auto")
                    timing = _ours(name, a, before=settle)
                    work = f"{name}, n={n}, {who}" + ", from 4096² chunks" * tiles
                    note = f"{_spare_panels(cluster, name, a):.1f} panels"
                    yield row(work, timing, *peers[name], flops=_flops(name, n), note=note)
                    del a
                    time.sleep(0.2)
                if workers == 1:
                    peers[name] = "itself on 1 worker", timing
