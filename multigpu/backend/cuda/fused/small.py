"""Stacks of matrices up to 32 x 32: one kernel for each function, with a team for each matrix."""

from __future__ import annotations

import numpy as np

from multigpu.backend.cuda.fused import programs
from multigpu.backend.cuda.fused.launch import NO_OPERAND, Launches
from multigpu.backend.cuda.fused.programs import Kind, SvdJob
from multigpu.backend.fused_protocol import Fused
from multigpu.backend.protocol import Array

_SIDES_FOR_A_TEAM = 1024
"""More right-hand sides are shared among teams, each of which factors the matrix for itself."""
_MOST_PARTS = 2**16 - 1
_VECTORS_FROM = 9
"""From this order, most lanes would idle if each took a right-hand side."""


def _spans(sides: int) -> tuple[int, int]:
    """Return how many right-hand sides a team takes, and how many teams that needs."""
    span = max(_SIDES_FOR_A_TEAM, -(-sides // _MOST_PARTS))
    return span, -(-sides // span)


def cholesky(stack: Launches, upper: bool, a: Array) -> Fused:
    program, out = programs.cholesky(a.shape[-1], a.dtype), stack.empty(*a.shape[-2:])
    stack.of_teams(program, "cholesky", stack.operand(a), int(upper), out)
    return stack.finish(out)


def lu(stack: Launches, a: Array, factors: tuple[Array, Array, Array]) -> None:
    program = programs.lu(*a.shape[-2:], a.dtype, factors=True)
    stack.of_teams(program, "lu", stack.operand(a), *factors)


def determinant(stack: Launches, a: Array, values: Array, logs: Array | int) -> None:
    program = programs.lu(*a.shape[-2:], a.dtype, factors=False)
    stack.of_teams(program, "determinant", stack.operand(a), values, logs)


def inv(stack: Launches, a: Array) -> Fused:
    program, out = programs.solve(a.shape[-1], a.dtype, Kind.INVERSE), stack.empty(*a.shape[-2:])
    stack.of_teams(program, "inv", stack.operand(a), out)
    return stack.finish(out)


def solve(
    stack: Launches, kind: Kind, a: Array, b: Array, *, conjugate: bool = False, unit: bool = False
) -> Fused:
    n, k = b.shape[-2:]
    out, (span, parts) = stack.empty(n, k), _spans(k)
    # In single precision the probes often look bad, and only the general kernel then looks closer.
    if kind is Kind.GENERAL and k == 1 and n >= _VECTORS_FROM and a.dtype.char in "dD":
        program = programs.solve_vector(n, a.dtype)
        stack.of_teams(program, "solve", stack.operand(a), stack.operand(b), out)
        return stack.finish(out)
    arguments = stack.operand(a), stack.operand(b), k, span, int(conjugate), int(unit), out
    stack.of_teams(programs.solve(n, a.dtype, kind), "solve", *arguments, parts=parts)
    return stack.finish(out)


def matmul(stack: Launches, a: Array, b: Array) -> Array:
    (m, k), n = a.shape[-2:], b.shape[-1]
    program, out = programs.matmul(m, k, n, a.dtype), stack.empty(m, n)
    stack.of_teams(program, "matmul", stack.operand(a), stack.operand(b), out)
    return out


def chain(stack: Launches, a: Array) -> Array:
    t, n, _ = a.shape[-3:]
    program, out = programs.matmul(n, n, n, a.dtype, chain=True), stack.empty(n, n)
    stack.of_teams(program, "chain", stack.operand(a, 3), t, out)
    return out


def advance(stack: Launches, a: Array, start: Array, out: Array) -> None:
    t, n, k = out.shape[-3:]
    operands = stack.operand(a, 3), t, stack.operand(start), stack.target(out, 3)
    stack.of_teams(programs.matmul(n, n, k, a.dtype, chain=True), "advance", *operands)


def expm_frechet(stack: Launches, both: bool, a: Array, e: Array, *, tensor: bool) -> Fused:
    n = a.shape[-1]
    program, per_block = programs.expm_frechet(n, a.dtype, tensor=tensor)
    out, grid = stack.empty((1 + both) * n, n), (-(-stack.count // per_block),)
    arguments = stack.operand(a), stack.operand(e), n, int(both), out
    stack.run(program, "expm_frechet", grid, program.macro("THREADS"), *arguments)
    return stack.finish(out)


def eigh(stack: Launches, vectors: bool, a: Array) -> Fused:
    n = a.shape[-1]
    w, v = stack.empty(n, dtype=np.finfo(a.dtype).dtype), stack.empty(n, n) if vectors else 0
    stack.of_teams(programs.eigh(n, a.dtype, vectors=vectors), "eigh", stack.operand(a), w, v)
    return stack.finish(*(w, v)[: 1 + vectors])


def svd(stack: Launches, vectors: bool, a: Array) -> Fused:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    s = stack.empty(k, dtype=np.finfo(a.dtype).dtype)
    pair = (stack.empty(m, k), stack.empty(k, n)) if vectors else (0, 0)
    program = programs.svd(m, n, a.dtype, SvdJob.VECTORS if vectors else SvdJob.VALUES)
    stack.of_teams(program, "svd", stack.operand(a), s, *pair)
    return stack.finish(s, *pair[: 2 * vectors])


def lstsq(stack: Launches, cutoff: float, a: Array, b: Array | None) -> Fused:
    """Without `b`, the only result is the pseudo-inverse."""
    (m, n), real = a.shape[-2:], np.finfo(a.dtype).dtype
    k = m if b is None else b.shape[-1]
    x, (span, parts), rest = stack.empty(n, k), _spans(k), list[Array]()
    if b is not None:
        rest = [stack.empty(k, dtype=real), stack.empty(dtype=np.int64)]
        rest.append(stack.empty(min(m, n), dtype=real))
    operands = stack.operand(a), NO_OPERAND if b is None else stack.operand(b)
    arguments = *operands, k, span, np.float64(cutoff), x, *(rest or (0, 0, 0))
    program = programs.svd(m, n, a.dtype, SvdJob.LEAST_SQUARES)
    stack.of_teams(program, "lstsq", *arguments, parts=parts)
    return stack.finish(x, *rest)
