"""Updates on the INT8 tensor cores, beside cuSOLVER, cuBLAS and our own float64 path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import dask
import numpy as np

import multigpu as mg
from benchmarks import dense, qr_matmul
from benchmarks.harness import free_gpu_memory, measure, row, settle, workers_on_one_gpu
from benchmarks.matrices import Matrix
from tests.support import exact_product

ORDER, CHECKED, SAMPLED = 45056, 16384, 48


def traced(run: Callable[[], Any]) -> tuple[Any, str]:
    """Return the result, and the share of its flops that were done in integers."""
    settle()
    with mg.trace() as t:
        result = run()
    frame = t.to_frame()
    return result, f"{frame.int8_flops.sum() / frame.flops.sum():.0%}"


def through_dask() -> Iterator[dict]:
    peers, square = {}, qr_matmul.SQUARE
    for name in dense.FACTORS:
        peers[name] = dense.PEERS[name], dense.theirs(name, dense.matrix(name, ORDER).whole())
        free_gpu_memory()
    a = square.whole()
    peers["matmul"] = "cuBLAS", measure(partial(a.dot, a), qr_matmul.error_of_square, repeats=2)
    del a
    free_gpu_memory()
    with workers_on_one_gpu(1):
        for name, peer in peers.items():
            if name == "matmul":
                a, flops = square.on_workers(), 2 * square.rows**3
                run = partial(mg.matmul, a, a)
                timed = partial(measure, run, qr_matmul.error_of_square, repeats=2, before=settle)
            else:
                a, flops = dense.matrix(name, ORDER).on_workers(), dense.flops(name, ORDER)
                run = partial(dense.FACTORS[name], a)
                timed = partial(dense.ours, name, a, before=settle)
            timing, share = timed(), traced(run)[1]
            with dask.config.set({"multigpu.int8": False}):
                plain = timed()
            note = (
                f"{share} in integers; without, {plain.median * 1e3:.0f} ms and {plain.error:.0e}"
            )
            yield row(f"{name}, n={len(a)}, 1 worker", timing, *peer, flops=flops, note=note)
            del a, run, timed


def _families(n: int) -> Iterator[tuple[str, str, Any]]:
    rng, uniform = np.random.default_rng(0), Matrix(n, n).whole()
    d, points = cupy.asarray(10 ** rng.uniform(-20, 20, n)), cupy.asarray(rng.random(n))
    kernel = cupy.exp(-20 * (points[:, None] - points) ** 2) + 1e-9 * cupy.eye(n)
    yield "Cholesky", "random", dense.matrix("Cholesky", n).whole()
    yield "Cholesky", "a nearly singular kernel, graded over 40 decades", d[:, None] * kernel * d
    yield "Cholesky", "nearly diagonal", Matrix(n, n, True, 1e6).whole()
    yield "LU", "random", uniform
    yield "LU", "columns graded over 40 decades", uniform * d
    yield "LU", "rows graded over 40 decades", uniform * d[:, None]
    yield "LU", "nearly singular", uniform - uniform.mean(axis=0) * (1 - 1e-12)
    yield "matmul", "random", (uniform, uniform)
    yield "matmul", "positive", (abs(uniform), abs(uniform))
    yield "matmul", "cancelling", (uniform, mg.inv(uniform))
    yield "matmul", "graded outside", (d[:, None] * uniform, uniform * d)
    yield "matmul", "graded inside", (uniform * d, uniform / d[:, None])


def _entrywise(left: Any, right: Any, expected: Any, sizes: Any = None) -> float:
    """Return the largest error among the crossings of some rows and the same columns."""
    some = np.sort(np.random.default_rng(0).choice(len(left), SAMPLED, replace=False))
    x, y, block = left[some].get(), right[:, some].get(), expected[some][:, some].get()
    sizes = abs(x) @ abs(y) if sizes is None else np.outer(*[sizes[some].get()] * 2)
    largest = abs(y).max(axis=1)  # The reference too needs an even inner dimension.
    scales = np.ldexp(1.0, np.frexp(largest)[1])
    x, y = x * scales * (largest > 0), y / scales[:, None]
    return float((abs(exact_product(x, y) - block) / sizes).max())


def _error(name: str, a: Any, peer: bool = False) -> float:
    if name == "matmul":
        return _entrywise(*a, a[0] @ a[1] if peer else mg.matmul(*a, block=2048))
    if name == "Cholesky":
        l = cupy.linalg.cholesky(a) if peer else mg.cholesky(a, block=2048)
        return _entrywise(l, l.T, a, a.diagonal() ** 0.5)
    f = mg.LU(a, block=4096)
    return _entrywise(f.L, f.U, a[f.perm])


def accuracy() -> Iterator[dict]:
    for name, family, a in _families(CHECKED):
        with dask.config.set({"multigpu.int8": "always"}):
            error, share = traced(partial(_error, name, a))
        with dask.config.set({"multigpu.int8": False}):
            plain, peer = _error(name, a), "" if name == "LU" else f"{_error(name, a, True):.1e}"
        cells = {
            "work": f"{name}, {family}",
            "in integers": share,
            "error": f"{error:.1e}",
            "in float64": f"{plain:.1e}",
            "ratio": f"{error / plain:.2f}",
            "cuSOLVER's or cuBLAS's": peer,
        }
        print(*cells.values(), sep=" | ")
        yield {"cells": cells}
