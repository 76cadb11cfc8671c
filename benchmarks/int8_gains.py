"""What integers gain in complex, paged and spread work, beside the same call in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import dask
import numpy as np

import multigpu as mg
from benchmarks import dense, qr_matmul
from benchmarks.harness import (
    free_gpu_memory,
    measure,
    peak_bytes,
    row,
    settle,
    workers_on_one_gpu,
)
from benchmarks.int8 import traced
from benchmarks.matrices import Matrix, distance, right_hand_side


def _compared(
    work: str, run: Callable[[], Any], error: Callable[[Any], float], cluster: Any = None
) -> dict:
    """On workers, the note has the most that one of them allocated."""
    timings, notes = [], []
    for setting in dask.config.get("multigpu.int8"), False:
        with dask.config.set({"multigpu.int8": setting}):
            if cluster:
                cluster.client.run(peak_bytes, True)
            timings.append(measure(run, error, repeats=3, budget=2, before=settle))
            if setting:
                notes.append(f"{traced(run)[1]} in integers")
        if cluster:
            peak = max(cluster.client.run(peak_bytes, False).values())
            notes.append(f"{'with' if setting else 'without'} them {peak / 1e9:.1f} GB")
    return row(work, timings[0], "itself in float64", timings[1], note="; ".join(notes))


def _uniform(n: int, *, is_complex: bool) -> Any:
    real = Matrix(n, n).whole()
    return real + 1j * Matrix(2 * n, n).block((n, 2 * n), (0, n)) if is_complex else real


def _backward_error(a: Any, x: Any, b: Any) -> float:
    return float(cupy.linalg.norm(a @ x - b) / (cupy.linalg.norm(a) * cupy.linalg.norm(x)))


def _exponential_times(a: Any, x: Any, steps: int = 16) -> Any:
    for _ in range(steps):
        term = x
        for k in range(1, 20):
            term = a @ term / (k * steps)
            x = x + term
    return x


def _factorization(name: str, n: int) -> dict:
    a, b = _uniform(n, is_complex=True), cupy.asarray(right_hand_side(n))
    if name == "Cholesky":
        a += a.T.conj()
        cupy.fill_diagonal(a, 4 * n**0.5)
    run = partial(dense.FACTORS[name], a)
    return _compared(f"{name}, complex, n={n}", run, lambda f: _backward_error(a, f.solve(b), b))


def _product(n: int) -> dict:
    a, x = _uniform(n, is_complex=True), cupy.asarray(right_hand_side(n))
    run, expected = partial(mg.matmul, a, a), mg.to_numpy(a @ (a @ x))
    return _compared(f"matmul, complex, n={n}", run, lambda c: distance(c @ x, expected))


def _inverse(n: int) -> dict:
    a, b = _uniform(n, is_complex=False), cupy.asarray(right_hand_side(n))
    return _compared(f"inv, n={n}", partial(mg.inv, a), lambda x: _backward_error(a, x @ b, b))


def _exponential(n: int, *, is_skew_hermitian: bool = False) -> dict:
    """The matrix has a spectral radius of about 4, or 8 if it is skew-Hermitian."""
    a, x = _uniform(n, is_complex=is_skew_hermitian), cupy.asarray(right_hand_side(n))
    a = (a - a.T.conj()) / 2 if is_skew_hermitian else a
    a *= 4 * np.sqrt(3 / n)
    work = f"expm, {'skew-Hermitian, ' * is_skew_hermitian}n={n}"
    expected = mg.to_numpy(_exponential_times(a, x))
    return _compared(work, partial(mg.expm, a), lambda e: distance(e @ x, expected))


def in_process() -> Iterator[dict]:
    for case in (
        partial(_factorization, "Cholesky", 24576),
        partial(_factorization, "LU", 24576),
        partial(_product, 16384),
        partial(_inverse, 32768),
        partial(_exponential, 8192),
        partial(_exponential, 16384),
        partial(_exponential, 8192, is_skew_hermitian=True),
    ):
        yield case()
        free_gpu_memory()


def _on(
    cluster: Any, where: str, orders: dict[str, int], *, is_lazy: bool = False
) -> Iterator[dict]:
    for name, n in orders.items():
        matrix = dense.matrix(name, n)
        a = matrix.lazy((n, 1024)) if is_lazy else matrix.on_workers()
        if name == "matmul":
            run, error = partial(mg.matmul, a, a), qr_matmul.error_of_square
        else:
            run, error = partial(dense.FACTORS[name], a), matrix.error_of_factor
        yield _compared(f"{name}, n={n}, {where}", run, error, cluster)
        del a, run


def on_workers() -> Iterator[dict]:
    with workers_on_one_gpu(1, device_memory_limit=32 * 10**9) as cluster:
        yield from _on(cluster, "paged under 32 GB", {"Cholesky": 98304}, is_lazy=True)
    orders = {"Cholesky": dense.LARGE["Cholesky"], "matmul": qr_matmul.N}
    with workers_on_one_gpu(4) as cluster, cluster.using(4, grid=(2, 2)):
        where = "4 workers sharing the GPU as 2×2"
        yield from _on(cluster, where, orders)
        with dask.config.set({"multigpu.int8": "always"}):
            yield from _on(cluster, f"{where}, forced", {"Cholesky": orders["Cholesky"]})
    with workers_on_one_gpu(2) as cluster, cluster.using(2, grid=(1, 2)):
        yield from _on(cluster, "2 workers sharing the GPU as 1×2", orders)
