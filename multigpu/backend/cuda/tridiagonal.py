"""Batched tridiagonal solves: fast without pivoting, then with it for the systems that need it."""

from __future__ import annotations

import cupy
import numpy as np

from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.systems import MAX_AXES, Systems, by_value
from multigpu.backend.protocol import Array, Breakdown, Tridiagonal, singular_tolerance

_SECTOR_BYTES = 32
_LINE_BYTES = 128
_SCRATCH_BYTES = 2**29


def solve_tridiagonal(problem: Tridiagonal, *, out: Array) -> Breakdown | None:
    systems = Systems([*problem[:4], out], periodic=problem.periodic)
    if systems.axes > MAX_AXES:
        dl, d, du, b = (cupy.ascontiguousarray(operand) for operand in problem[:4])
        x = cupy.empty(out.shape, out.dtype)
        breakdown = solve_tridiagonal(Tridiagonal(dl, d, du, b, problem.periodic), out=x)
        out[...] = x
        return breakdown

    rejected = cupy.zeros(systems.count + 1, np.uint8)
    # Well above the tolerance, so that the careful path alone decides what is singular.
    _solve_fast(systems, rejected, 16 * singular_tolerance(systems.n, systems.dtype))
    if rejected[-1].get():
        return _solve_pivoting(systems, cupy.flatnonzero(rejected[:-1]))
    return None


def _bits(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()


def _tiling(n: int, parts: int, along: int, across: int, floor: float, rejected: Array) -> Array:
    floor_bits = int(np.float64(floor).view(np.int64))
    return by_value(parts, *divmod(n, parts), along, across, floor_bits, rejected.data.ptr)


def _solve_fast(systems: Systems, rejected: Array, floor: float) -> None:
    n, size = systems.n, systems.dtype.itemsize
    # Interleaved systems are taken side by side: a sector's worth at least, a line's at best.
    fewest, best = (
        min(_bits(width // size), _bits(systems.count)) if systems.interleaved else 0
        for width in (_SECTOR_BYTES, _LINE_BYTES)
    )
    for program in programs.tridiagonal(systems.dtype):
        rows, threads = program.macro("ROWS"), program.macro("THREADS")
        along = _bits(-(-n // rows))
        across = min(best, _bits(threads) - along)
        if across >= fewest:
            teams = -(-systems.count >> across)
            blocks = -(-(teams << along + across) // threads)
            batch = systems.argument(full_partitions=n == rows << along)
            tiling = _tiling(n, 1 << along, along, across, floor, rejected)
            kernel(program, "solve")((blocks,), (threads,), (batch, tiling))
            return
    _solve_long(systems, rejected, floor, across=min(best, 3))


def _solve_long(systems: Systems, rejected: Array, floor: float, *, across: int) -> None:
    program = programs.tridiagonal_long(systems.dtype)
    rows, threads = program.macro("ROWS"), program.macro("THREADS")
    parts, along = -(-systems.n // rows), _bits(threads) - across
    order = "F" if systems.interleaved else "C"
    reduced = Systems(
        [cupy.empty((systems.count, parts), systems.dtype, order) for _ in range(5)],
        periodic=systems.periodic,
    )
    blocks = -(-systems.count >> across) * -(-parts // ((1 << along) - 1))
    arguments = (
        systems.argument(full_partitions=systems.n % rows == 0),
        _tiling(systems.n, parts, along, across, floor, rejected),
        reduced.argument(),
    )
    kernel(program, "reduce")((blocks,), (threads,), arguments)
    # The reduced diagonal shrinks by up to `rows`, and its rounding errors do not.
    _solve_fast(reduced, rejected, min(floor * rows, 2**-6))
    kernel(program, "expand")((blocks,), (threads,), arguments)


def _solve_pivoting(systems: Systems, chosen: Array) -> Breakdown | None:
    solve = kernel(programs.banded_pivoting(systems.dtype, periodic=systems.periodic), "solve")
    entries = systems.n * (6 if systems.periodic else 4)
    at_once = min(len(chosen), max(1, _SCRATCH_BYTES // (entries * systems.dtype.itemsize)))
    scratch = cupy.empty(at_once * entries, systems.dtype)
    vanished = cupy.empty(len(chosen), np.int64)
    tolerance = np.float64(singular_tolerance(systems.n, systems.dtype))
    for start in range(0, len(chosen), at_once):
        these = chosen[start : start + at_once]
        arguments = systems.argument(), these, len(these), tolerance, scratch, vanished[start:]
        solve((-(-len(these) // 64),), (64,), arguments)

    pivots = vanished.get()
    singular = np.flatnonzero(pivots >= 0)
    if not singular.size:
        return None
    flat = systems.in_c_order(chosen.get()[singular])
    return Breakdown(int(flat.min()), int(pivots[singular[flat.argmin()]]))
