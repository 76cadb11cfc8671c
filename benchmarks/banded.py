"""Batched tridiagonal solves in float64, beside cuSPARSE's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cupy
from nvmath.bindings import cusparse

import multigpu as mg
from benchmarks.harness import Timing, measure, row

UNKNOWNS = 2**26


def diagonal(shape: tuple[int, ...], seed: int, shift: float = 0) -> Any:
    return cupy.random.default_rng(seed).random(shape) * 2 + (shift - 1)


def systems(shape: tuple[int, ...], axis: int) -> list[Any]:
    """Diagonally dominant, with zeros where cuSPARSE wants them."""
    dl, d, du, b = (diagonal(shape, seed, 4 * (seed == 1)) for seed in range(4))
    cupy.moveaxis(dl, axis, 0)[0] = cupy.moveaxis(du, axis, 0)[-1] = 0
    return [dl, d, du, b]


def backward_error(operands: list[Any], x: Any, axis: int) -> float:
    dl, d, du, b = operands
    residual = dl * cupy.roll(x, 1, axis) + d * x + du * cupy.roll(x, -1, axis) - b
    return float(
        abs(residual).max() / ((abs(dl) + abs(d) + abs(du)).max() * abs(x).max() + abs(b).max())
    )


def ours(operands: list[Any], axis: int) -> Timing:
    return measure(
        lambda: mg.solve_tridiagonal(*operands, axis=axis),
        lambda x: backward_error(operands, x, axis),
        repeats=21,
    )


def strided_batch(operands: list[Any]) -> Timing:
    """It solves in place, so b is restored outside the timing, and its buffer is made once."""
    handle, x, (count, n) = cusparse.create(), operands[3].copy(), operands[3].shape
    arguments = handle, n, *(v.data.ptr for v in (*operands[:3], x)), count, n
    buffer = cupy.cuda.alloc(cusparse.dgtsv2strided_batch_buffer_size_ext(*arguments))
    return measure(
        lambda: cusparse.dgtsv2strided_batch(*arguments, buffer.ptr),
        lambda _: backward_error(operands, x, 1),
        before=lambda: cupy.copyto(x, operands[3]),
        repeats=7,
    )


def in_process() -> Iterator[dict]:
    for n in (64, 256, 1024):
        operands = systems((UNKNOWNS // n, n), 1)
        timings = ours(operands, 1), "gtsv2StridedBatch", strided_batch(operands)
        yield row(f"tridiagonal, contiguous, n={n}", *timings, bytes=5 * operands[3].nbytes)
