"""Solves in mixed precision, in this process, beside our own in float64."""

from __future__ import annotations

from collections.abc import Iterator

import multigpu as mg
from benchmarks.harness import free_gpu_memory, measure, row
from benchmarks.matrices import Matrix, definite, right_hand_side

EDGE = 2 / 3**0.5
"""The eigenvalues of a symmetric `Matrix` reach this multiple of the root of its order."""
PROBLEMS = {
    "positive definite, condition 4": ("pos", definite(49152)),
    "positive definite, condition about 10³": ("pos", Matrix(49152, 49152, True, 1.002 * EDGE)),
    "general, which falls back": ("gen", Matrix(32768, 32768)),
}


def _compare(title: str, kind: str, matrix: Matrix) -> dict:
    a, b = matrix.whole(), right_hand_side(matrix.rows)
    mixed, full = (
        measure(
            lambda p=precision: mg.solve(a, b, assume_a=kind, precision=p),
            matrix.backward_error,
            repeats=3,
        )
        for precision in ("mixed", "full")
    )
    return row(f"{title}, n={matrix.rows}", mixed, 'precision="full"', full)


def in_process() -> Iterator[dict]:
    for title, problem in PROBLEMS.items():
        yield _compare(title, *problem)
        free_gpu_memory()
