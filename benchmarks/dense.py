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

FACTORS = {"Cholesky": mg.Cholesky, "LU": mg.LU}
PEERS = {"Cholesky": "torch.linalg.cholesky", "LU": "torch.linalg.lu_factor"}
LARGE = {"Cholesky": 49152, "LU": 32768}
KEPT = 16384


def matrix(name: str, n: int) -> matrices.Matrix:
    return matrices.definite(n) if name == "Cholesky" else matrices.Matrix(n, n)


def flops(name: str, n: int) -> float:
    return n**3 / 3 * (1 if name == "Cholesky" else 2)


def _repeats(n: int) -> int:
    return 101 if n <= 2048 else 15 if n <= 8192 else 5 if n <= 16384 else 3


def ours(name: str, a: Any, **options: Any) -> Timing:
    error = matrix(name, len(a)).error_of_factor
    return measure(lambda: FACTORS[name](a), error, repeats=_repeats(len(a)), **options)


def theirs(name: str, a: Any) -> Timing:
    import torch

    a, b = torch.from_dlpack(a), torch.as_tensor(matrices.right_hand_side(len(a))).cuda()[:, None]

    def error(f: Any) -> float:
        if name == "LU":
            return matrix(name, len(a)).backward_error(torch.linalg.lu_solve(*f, b))
        y = torch.linalg.solve_triangular(f, b, upper=False)
        x = torch.linalg.solve_triangular(f.mT, y, upper=True)
        return matrix(name, len(a)).backward_error(x)

    factor = torch.linalg.lu_factor if name == "LU" else torch.linalg.cholesky
    return measure(lambda: factor(a), error, repeats=_repeats(len(a)))


def in_process() -> Iterator[dict]:
    for name in FACTORS:
        for n in (1024, 2048, 4096, 8192, 16384, 32768):
            a = matrix(name, n).whole()
            mine, other = ours(name, a), theirs(name, a)
            yield row(f"{name}, n={n}", mine, PEERS[name], other, flops=flops(name, n))
            del a
            free_gpu_memory()


def _spare_memory(cluster: mg.Cluster, name: str, a: Any) -> float:
    """Return the most that any worker allocated beyond its part of the factor, in GiB."""
    time.sleep(0.2)
    cluster.client.run(peak_bytes, True)
    with FACTORS[name](a) as factor:
        peaks, kept = cluster.client.run(peak_bytes, False), factor._held()
    names = {device["address"]: f"worker {device['worker']}" for device in cluster.devices}
    return max(peak - kept[names[address]] for address, peak in peaks.items()) / 2**30


def _products() -> dict:
    """The ceiling: the update's product, repeated for as long as a large factorization lasts."""
    m, width, count, backend = 24576, 2048, 250, cuda_backend()
    panel, top, column = (matrices.Matrix(width, k).whole().T for k in (m, width, m))

    def run() -> None:
        for _ in range(count):
            backend.gemm(-1, panel, top, 1, column, trans_b="C")

    done = 2 * count * m * width**2
    return row("cuBLAS products alone", measure(run, repeats=3), None, None, flops=done)


def _exact_rcond() -> float:
    import cupy

    a = matrix("LU", KEPT).whole()
    return 1 / float(cupy.linalg.norm(a, 1) * cupy.linalg.norm(cupy.linalg.inv(a), 1))


def through_dask() -> Iterator[dict]:
    yield _products()
    peers, rcond = dict[str, Any](), _exact_rcond()
    for name, n in LARGE.items():
        peers[name] = PEERS[name], theirs(name, matrix(name, n).whole())
        free_gpu_memory()

    with workers_on_one_gpu(1) as cluster:
        yield from _factorizations(cluster, "1 worker", peers)
        yield from _with_a_kept_factor("1 worker", rcond)
    with workers_on_one_gpu(4) as cluster:
        yield from _with_a_kept_factor("4 workers sharing the GPU, grid not given", rcond)
        for p, q in ((1, 4), (2, 2)):
            with cluster.using(4, grid=(p, q)):
                who = f"4 workers sharing the GPU as {p}×{q}"
                yield from _factorizations(cluster, who, peers)
                yield from _with_a_kept_factor(who, rcond)


def _factorizations(cluster: mg.Cluster, who: str, peers: dict[str, Any]) -> Iterator[dict]:
    """One worker's times become the peers of the grids."""
    alone = len(cluster.devices) == 1
    for name, n in LARGE.items():
        a = matrix(name, n).on_workers()
        timing, note = ours(name, a, before=settle), f"{_spare_memory(cluster, name, a):.1f} GiB"
        yield row(f"{name}, n={n}, {who}", timing, *peers[name], flops=flops(name, n), note=note)
        peers[name] = ("itself on 1 worker", timing) if alone else peers[name]
        del a
        time.sleep(0.2)


def _with_a_kept_factor(who: str, exact_rcond: float) -> Iterator[dict]:
    kept, b = matrix("LU", KEPT), matrices.right_hand_side(KEPT)
    with mg.LU(kept.on_workers()) as factor:
        timing = measure(lambda: factor.solve(b), kept.backward_error, repeats=15)
        yield row(f"solve with a kept LU, n={KEPT}, {who}", timing, None, None)
        timing = measure(factor.rcond, lambda rcond: abs(rcond / exact_rcond - 1), repeats=7)
        yield row(f"rcond, n={KEPT}, {who}", timing, None, None)
