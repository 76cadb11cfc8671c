"""Batched band solves in float64, beside cuSPARSE's and beside a copy of as many bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import cupy
from nvmath.bindings import cusparse

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row

UNKNOWNS = 2**26


def diagonal(shape: tuple[int, ...], seed: int, shift: float = 0) -> Any:
    return cupy.random.default_rng(seed).random(shape) * 2 + (shift - 1)


def systems(shape: tuple[int, ...], axis: int, half: int = 1) -> list[Any]:
    """Diagonally dominant, with zeros where cuSPARSE wants them."""
    operands = [diagonal(shape, k, (2 + 2 * half) * (k == half)) for k in range(2 * half + 2)]
    for k in range(1, half + 1):
        cupy.moveaxis(operands[half - k], axis, 0)[:k] = 0
        cupy.moveaxis(operands[half + k], axis, 0)[-k:] = 0
    return operands


def backward_error(operands: list[Any], x: Any, axis: int) -> float:
    *diagonals, b = operands
    half = len(diagonals) // 2
    residual = sum(v * cupy.roll(x, half - k, axis) for k, v in enumerate(diagonals)) - b
    scale = sum(map(abs, diagonals)).max() * abs(x).max() + abs(b).max()
    return float(abs(residual).max() / scale)


def ours(operands: list[Any], axis: int) -> Timing:
    solve = mg.solve_tridiagonal if len(operands) == 4 else mg.solve_pentadiagonal
    return measure(
        lambda: solve(*operands, axis=axis),
        lambda x: backward_error(operands, x, axis),
        repeats=201,
    )


def by_cusparse(operands: list[Any], axis: int, routine: str, arguments: Callable) -> Timing:
    """These overwrite their operands, which are restored outside the timing, as is their buffer."""
    handle, work = cusparse.create(), [v.copy() for v in operands]
    given = handle, *arguments(*(v.data.ptr for v in work))
    buffer = cupy.cuda.alloc(getattr(cusparse, f"{routine}_buffer_size_ext")(*given))
    return measure(
        lambda: getattr(cusparse, routine)(*given, buffer.ptr),
        lambda _: backward_error(operands, work[-1], axis),
        before=lambda: list(map(cupy.copyto, work, operands)),
        repeats=7,
    )


def strided_batch(operands: list[Any]) -> tuple[str, Timing]:
    count, n = operands[0].shape
    timing = by_cusparse(operands, 1, "dgtsv2strided_batch", lambda *p: (n, *p, count, n))
    return "gtsv2StridedBatch", timing


def interleaved_batch(operands: list[Any]) -> tuple[str, Timing]:
    """Algorithm 0 is Thomas's for three diagonals, and QR, the only one, for five."""
    (n, count), name = operands[0].shape, "gtsv" if len(operands) == 4 else "gpsv"
    timing = by_cusparse(operands, 0, f"d{name}_interleaved_batch", lambda *p: (0, n, *p, count))
    return f"{name}InterleavedBatch", timing


def copy(moved: int) -> tuple[str, Timing]:
    """A copy that reads and writes this many bytes in all."""
    source = diagonal((moved // 16,), 0)
    target = cupy.empty_like(source)
    return "device copy", measure(lambda: cupy.copyto(target, source), repeats=21)


def _row(work: str, operands: list[Any], axis: int, peer: Callable | None = None) -> dict:
    moved = sum(v.nbytes for v in (*operands, operands[-1]) if v.size > operands[-1].shape[axis])
    line = row(work, ours(operands, axis), *(peer(operands) if peer else copy(moved)), bytes=moved)
    free_gpu_memory()
    return line


def in_process() -> Iterator[dict]:
    for n in (64, 256, 1024):
        yield _row(f"contiguous, n={n}", systems((UNKNOWNS // n, n), 1), 1, strided_batch)
    for n in (16, 17, 64, 100, 255, 513, 1024, 2049, 3001, 4096):
        yield _row(f"contiguous, n={n}", systems((UNKNOWNS // n, n), 1), 1)
    for n in (64, 256, 1024):
        yield _row(f"leading axis, n={n}", systems((n, UNKNOWNS // n), 0), 0, interleaved_batch)
    yield _row("4 systems of 2²⁴", systems((4, 2**24), 1), 1, strided_batch)
    for axis in range(3):
        shared = [v.reshape([-1 if i == axis else 1 for i in range(3)]) for v in systems((512,), 0)]
        yield _row(f"one matrix, 512³, axis {axis}", [*shared[:3], diagonal((512,) * 3, 3)], axis)
    for n in (64, 256, 1024):
        operands = systems((n, UNKNOWNS // n), 0, half=2)
        yield _row(f"pentadiagonal, leading axis, n={n}", operands, 0, interleaved_batch)
    yield _row("pentadiagonal, contiguous, n=256", systems((UNKNOWNS // 256, 256), 1, half=2), 1)
