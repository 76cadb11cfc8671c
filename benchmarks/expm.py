"""Batched matrix exponentials, beside PyTorch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cupy

import multigpu as mg
from benchmarks.harness import free_gpu_memory, measure, row
from tests.support import precise_expm, relative_error

STACK_BYTES = 2**29


def stack(n: int, dtype: str, nbytes: int = STACK_BYTES, seed: int = 0) -> Any:
    """Entries, or their real and imaginary parts, are normal with deviation 4 / n."""
    count, real = nbytes // (n * n * cupy.dtype(dtype).itemsize), cupy.finfo(dtype).dtype
    width = 2 * n if cupy.dtype(dtype).kind == "c" else n
    a = cupy.random.default_rng(seed).standard_normal((count, n, width), dtype=real)
    a *= 4 / n
    return a.view(dtype)


def compare(n: int, dtype: str) -> dict:
    import torch

    a = stack(n, dtype)
    exact, theirs = precise_expm(a[-8:].get()), torch.from_dlpack(a)

    def error(result: Any) -> float:
        return relative_error(result[-8:], exact)

    ours = measure(lambda: mg.expm(a), error, repeats=15)
    peer = measure(lambda: torch.linalg.matrix_exp(theirs), error, repeats=3)
    free_gpu_memory()
    return row(f"{n}×{n}, {dtype}", ours, "torch.linalg.matrix_exp", peer, bytes=2 * a.nbytes)


def in_process() -> Iterator[dict]:
    for n in (4, 8, 16, 32):
        yield compare(n, "float64")
