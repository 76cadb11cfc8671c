"""General band systems: a team for each narrow one, and a block for the wide and the doubted."""

from __future__ import annotations

import cupy
import numpy as np

from multigpu.backend.cuda.fused import programs
from multigpu.backend.cuda.fused.launch import NO_OPERAND, Launches
from multigpu.backend.cuda.systems import by_value, indices
from multigpu.backend.protocol import Array, Breakdown, Findings, GeneralBands

_WIDEST_FOR_A_TEAM = 16
_SIDES_AT_ONCE, _MOST_SIDES = 4, 16
"""A team factors its matrix again for each few right-hand sides."""
_SCRATCH_BYTES = 2**30


def solve_general_bands(problem: GeneralBands) -> tuple[Array, Findings]:
    stack, (n, k) = Launches(problem.batch, problem.b.dtype, growth=True), problem.b.shape[-2:]
    parts = [stack.operand(x, 2 + bool(problem.order)) for x in problem.parts]
    described = b"".join(x.tobytes() for x in (*parts, NO_OPERAND, NO_OPERAND)[:3])
    bands = by_value([], described + indices(n, problem.lower, problem.upper, problem.order))
    x, m = stack.empty(n, k), problem.order or max(problem.lower, problem.upper, 1)
    if m > _WIDEST_FOR_A_TEAM or k > _MOST_SIDES:
        return x, _by_blocks(stack, problem, bands, cupy.arange(stack.count, dtype=np.int64), x)

    sides = min(k, _SIDES_AT_ONCE)
    stack.is_small &= n <= programs.BLOCKED
    program = programs.narrow_bands(m, sides, x.dtype, blocks=bool(problem.order))
    scratch = stack.empty(-(-n // m) * m, 3 * m + sides)
    for start in range(0, k, sides):
        first = min(start, k - sides)
        b, out = stack.operand(problem.b[..., first:]), x.data.ptr + first * x.itemsize
        stack.of_teams(program, "solve", bands, b, k, np.float64(problem.tolerance), scratch, out)
    del scratch
    doubtful = stack.finish().doubtful
    if doubtful is None:
        return x, Findings(None, stack.flags.grown())
    return x, _by_blocks(stack, problem, bands, doubtful, x)


def _by_blocks(
    stack: Launches, problem: GeneralBands, bands: Array, chosen: Array, x: Array
) -> Findings:
    (n, k), lower, upper = x.shape[-2:], problem.lower, problem.upper
    entries = n * (2 * lower + upper + 1)
    at_once = min(len(chosen), max(1, _SCRATCH_BYTES // (entries * x.itemsize)))
    work = cupy.empty((at_once, entries), x.dtype)
    sizes, vanished = cupy.empty((at_once, n), np.finfo(x.dtype).dtype), cupy.empty_like(chosen)
    drives = cupy.empty((at_once, k), np.uint32)
    threads = 32 * min(max(-(-lower // 4), 2), 32)
    common = bands, stack.operand(problem.b), k, np.float64(problem.tolerance)
    for start in range(0, len(chosen), at_once):
        these = chosen[start : start + at_once]
        arguments = *common, these, work, sizes, drives, x, vanished[start:]
        stack.run(programs.wide_bands(x.dtype), "solve", (len(these),), threads, *arguments)
    stack.flags.verdict()
    pivots, grown = vanished.get(), stack.flags.grown()
    if not (singular := np.flatnonzero(pivots >= 0)).size:
        return Findings(None, grown)
    return Findings(Breakdown(int(chosen.get()[singular[0]]), int(pivots[singular[0]])), grown)
