"""Integer null spaces in this process, beside python-flint. The error counts wrong vectors."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import cupy
import numpy as np

import multigpu as mg
from benchmarks.harness import Timing, measure, row, wait_for_gpu
from multigpu.backend.integers import from_flint, to_flint

PHASES = {
    "pivots": "exact.multimodular.guess_pivots",
    "elimination": "backend.cuda.modular.solve",
    "remaindering": "backend.cuda.modular.combine",
    "proof": "backend.cuda.modular.are_solutions",
    "Python integers": "exact.multimodular.from_limbs",
    "gcds": "exact.echelon.Solutions.primitive",
    "lattice": "exact.nullspace.saturated",
}


def _phases(run: Callable[[], Any]) -> str:
    """Of one more run, which waits for the GPU after each phase."""
    seconds = Counter[str]()

    def timed(phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), function(*args)
            wait_for_gpu()
            seconds[phase] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for phase, name in PHASES.items():
            target = f"multigpu.{name}"
            patches.enter_context(patch(target, timed(phase, resolve_name(target))))
        timed("all", run)()
    seconds["copies and the rest"] = seconds.pop("all") - seconds.total()
    return "ms: " + ", ".join(f"{phase} {value * 1e3:.0f}" for phase, value in seconds.items())


def _once(run: Callable[[], Any]) -> tuple[Timing, Any]:
    """The peer takes seconds, and has nothing to warm up."""
    start, result = time.perf_counter(), run()
    return Timing([time.perf_counter() - start]), result


def _wrong(vectors: list, expected: list) -> int:
    return sum(x != y for x, y in zip(vectors, expected, strict=True))


def _compare(a: Any, lattice: bool, peer: str, theirs: Timing, error: Callable[..., int]) -> dict:
    run = partial(mg.integer_nullspace, cupy.asarray(a), lattice=lattice)
    ours = measure(run, error, repeats=3)
    title = f"{len(a)} × {a.shape[1]}, lattice={lattice}"
    return row(title, ours, f"python-flint's {peer}", theirs, note=_phases(run))


def _rational(a: Any) -> dict:
    theirs, (basis, nullity) = _once(to_flint(a).nullspace)
    expected = []
    for vector in from_flint(basis).T[:nullity]:
        sign = 1 if vector[np.flatnonzero(vector)[-1]] > 0 else -1
        expected.append((vector // (sign * math.gcd(*vector))).tolist())
    return _compare(a, False, "nullspace", theirs, lambda x: _wrong(x.T.tolist(), expected))


def _lattice(a: Any) -> dict:
    m, n = a.shape
    theirs, hermite = _once(to_flint(np.hstack([a.T, np.identity(n, int)])).hnf)
    expected = [line[m:] for line in hermite.tolist() if not any(line[:m])]
    return _compare(
        a, True, "hnf", theirs, lambda x: _wrong(to_flint(x.T).hnf().tolist(), expected)
    )


def in_process() -> Iterator[dict]:
    rng = np.random.default_rng(0)
    yield _rational(rng.integers(-9, 10, (400, 600)))
    yield _lattice(rng.integers(-9, 10, (200, 300)))
