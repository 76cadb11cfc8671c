"""Batched matrix exponentials, beside PyTorch's and JAX's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import scipy.linalg

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row
from tests.support import precise_expm, relative_error

STACK_BYTES = 2**29


def stack(n: int, dtype: str, nbytes: int = STACK_BYTES, seed: int = 0) -> Any:
    """Entries, or their real and imaginary parts, are normal with deviation 4 / n."""
    count, real = nbytes // (n * n * cupy.dtype(dtype).itemsize), cupy.finfo(dtype).dtype
    width = 2 * n if cupy.dtype(dtype).kind == "c" else n
    a = cupy.random.default_rng(seed).standard_normal((count, n, width), dtype=real)
    a *= 4 / n
    return a.view(dtype)


def _error(a: Any) -> Callable[[Any], float]:
    """On the last matrices. Extended precision is too slow for large ones, where SciPy serves."""
    few = 8 if len(a[0]) <= 32 else 1
    exact = (precise_expm if len(a[0]) <= 128 else scipy.linalg.expm)(a[-few:].get())
    return lambda result: relative_error(result[-few:], exact)


def _torch(a: Any, error: Callable[[Any], float]) -> Timing:
    import torch

    tensor = torch.from_dlpack(a)
    return measure(lambda: torch.linalg.matrix_exp(tensor), error, repeats=3)


def _jax(a: Any, error: Callable[[Any], float]) -> Timing:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_enable_x64", True)
    array = jax.numpy.from_dlpack(a)
    return measure(lambda: jax.scipy.linalg.expm(array).block_until_ready(), error, repeats=3)


def _compare(a: Any, title: str, peers: dict[str, Callable]) -> dict:
    """The faster peer is the row's own, and the other is in its note."""
    error = _error(a)
    ours = measure(lambda: mg.expm(a), error, repeats=15)
    timings = {name: peer(a, error) for name, peer in peers.items()}
    fastest, *others = sorted(timings, key=lambda name: timings[name].median)
    slower = ", ".join(f"{name}: {timings[name].median * 1e3:.4g} ms" for name in others)
    more = {"note": slower} if others else {}
    return row(title, ours, fastest, timings[fastest], bytes=2 * a.nbytes, **more)


def in_process() -> Iterator[dict]:
    for n in (4, 8, 16, 32, 64, 128, 256, 4096):
        a = stack(n, "float64", 8 * n * n if n == 4096 else STACK_BYTES)
        yield _compare(a, f"{n}×{n}" + ", one" * (n == 4096), {"PyTorch": _torch, "JAX": _jax})
        free_gpu_memory()


def every_size() -> Iterator[dict]:
    """For each dtype and range of n, the n at which the lead over PyTorch is least."""
    for dtype in ("float32", "float64", "complex64", "complex128"):
        for low, high in ((2, 8), (9, 16), (17, 32)):
            lines = [
                _compare(stack(n, dtype), f"{dtype}, worst of n ≤ {high}: {n}", {"PyTorch": _torch})
                for n in range(low, high + 1)
            ]
            free_gpu_memory()
            yield min(lines, key=lambda x: x["peer"]["median_seconds"] / x["median_seconds"])
