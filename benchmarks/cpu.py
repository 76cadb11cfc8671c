"""The CPU backend on one core, beside SciPy."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

import multigpu as mg
from benchmarks.harness import measure, row
from tests.batched.bands import backward_error, systems
from tests.support import precise_expm, random, relative_error

COUNT = 100_000


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else "a CPU"


def device() -> str:
    return f"one core of {processor()}"


def _expm() -> dict:
    a = random((COUNT, 8, 8)) / 2
    exact = precise_expm(a[-100:])
    ours, theirs = (
        measure(lambda f=f: f(a), lambda x: relative_error(x[-100:], exact), repeats=3)
        for f in (mg.expm, scipy.linalg.expm)
    )
    return row("expm, 100,000 of 8×8", ours, "scipy.linalg.expm", theirs)


def _tridiagonal(count: int, n: int) -> dict:
    """LAPACK gets the systems already joined, in copies that it may overwrite, made untimed."""
    dl, d, du, b = operands = systems((count, n))
    dl[:, 0] = du[:, -1] = 0
    joined = dl.ravel()[1:], d.ravel(), du.ravel()[:-1], b.ravel()
    copies = [np.empty_like(x) for x in joined]

    def restore() -> None:
        for copy, x in zip(copies, joined, strict=True):
            copy[...] = x

    def gtsv() -> np.ndarray:
        overwrite = {f"overwrite_{name}": True for name in ("dl", "d", "du", "b")}
        return scipy.linalg.lapack.dgtsv(*copies, **overwrite)[3].reshape(count, n)

    def error(x: np.ndarray) -> float:
        return backward_error(*operands, x)

    ours = measure(lambda: mg.solve_tridiagonal(*operands), error, repeats=7)
    theirs = measure(gtsv, error, repeats=7, before=restore)
    return row(f"tridiagonal, {count:,} of {n:,}", ours, "one gtsv call, in place", theirs)


def in_process() -> Iterator[dict]:
    with threadpool_limits(1):
        yield _expm()
        yield _tridiagonal(COUNT, 64)
        yield _tridiagonal(1, 1_000_000)
