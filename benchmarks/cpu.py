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


def _tridiagonal() -> dict:
    dl, d, du, b = operands = systems((COUNT, 64))
    bands = np.stack([np.roll(du, 1, 1), d, np.roll(dl, -1, 1)], axis=1)

    def loop() -> np.ndarray:
        return np.array([scipy.linalg.solve_banded((1, 1), *p) for p in zip(bands, b, strict=True)])

    ours, theirs = (
        measure(f, lambda x: backward_error(*operands, x), repeats=3)
        for f in (lambda: mg.solve_tridiagonal(*operands), loop)
    )
    return row("tridiagonal, 100,000 of 64", ours, "a loop of solve_banded", theirs)


def in_process() -> Iterator[dict]:
    with threadpool_limits(1):
        yield _expm()
        yield _tridiagonal()
