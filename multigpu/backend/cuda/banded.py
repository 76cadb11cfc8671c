"""Batched band solves: fast without pivoting, then with it for the systems that need it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import cupy
import numpy as np

from multigpu.backend.cuda import programs, tilings
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.flags import Flags
from multigpu.backend.cuda.systems import MAX_AXES, Systems, by_value, indices, systems_of
from multigpu.backend.protocol import Array, Banded, Breakdown, Findings

SHARED_FROM = 8192
"""With fewer systems, factoring their one matrix in a single warp takes longer than it saves."""
ROTATED_FROM, _MOST_ROTATED = 1024, 4096
"""A thread for each system is slower than rotations if the systems are this long and this few."""

Result = TypeVar("Result")

_SCRATCH_BYTES = 2**29
_UNSUITABLE, _GROWN = 2, -2


def solve_banded(problem: Banded, *, out: Array) -> Findings:
    operands, axis = (*problem.diagonals, problem.b, out), problem.axis
    systems = systems_of(operands, axis, problem.periodic)
    if systems.axes > MAX_AXES:
        return _compacted(solve_banded, problem, out)

    # Well above the tolerance, so that the careful path alone decides what is singular.
    floor, flags, verdict = 16 * problem.tolerance, Flags(systems.count, growth=True), None
    if systems.count >= SHARED_FROM and (launch := tilings.one_matrix(systems, floor)):
        coefficients = cupy.empty(3 * launch.parts * launch.program.macro("ROWS"), out.dtype)
        structs = systems.argument(operands), by_value([flags.address], launch.tiling)
        kernel(launch.program, "factor")((1,), (32,), (*structs, coefficients))
        kernel(launch.program, "solve")(launch.grid, launch.block, (*structs, coefficients))
        if (verdict := flags.verdict()) == _UNSUITABLE:
            flags, verdict = Flags(systems.count, growth=True), None
    if verdict is None:
        _solve_fast(systems, operands, flags.address, floor)
        verdict = flags.verdict()
    grown, breakdown = [flags.grown()], None
    if not (verdict or grown[0].size):
        return Findings()
    chosen = flags.raised() if verdict else ()
    if systems.n >= ROTATED_FROM and 0 < len(chosen) <= _MOST_ROTATED:
        chosen, more = _solve_by_rotations(systems, operands, chosen, problem.tolerance)
        grown.append(more)
    if len(chosen):
        breakdown, more = _solve_pivoting(systems, operands, chosen, problem.tolerance)
        grown.append(more)
    found = np.concatenate(grown)
    return Findings(breakdown, np.unique(systems.in_c_order(found)) if found.size else ())


def matmul_tridiagonal(problem: Banded, *, out: Array) -> None:
    operands, program = (*problem.diagonals, problem.b, out), programs.banded_product(out.dtype)
    systems = systems_of(operands, problem.axis, problem.periodic)
    if systems.axes > MAX_AXES:
        return _compacted(matmul_tridiagonal, problem, out)
    rows, threads = program.macro("ROWS"), program.macro("THREADS")
    lanes = 1 if systems.interleaved else min(32, 1 << (systems.n // 4).bit_length())
    per_system = lanes * -(-systems.n // (lanes * rows))
    arguments = systems.argument(operands), lanes * (not systems.interleaved), per_system
    kernel(program, "multiply")((-(-systems.count * per_system // threads),), (threads,), arguments)
    return None


def _compacted(function: Callable[..., Result], problem: Banded, out: Array) -> Result:
    """For a batch of more axes than the kernels index: copy it, with its systems contiguous."""
    x = cupy.moveaxis(out, problem.axis, -1).copy()
    views = (cupy.moveaxis(v, problem.axis, -1) for v in (*problem.diagonals, problem.b))
    *diagonals, b = (cupy.broadcast_to(v, (*x.shape[:-1], v.shape[-1])).copy() for v in views)
    result = function(problem._replace(diagonals=diagonals, b=b, axis=x.ndim - 1), out=x)
    out[...] = cupy.moveaxis(x, -1, problem.axis)
    return result


def _solve_fast(systems: Systems, operands: Sequence[Array], flags: int, floor: float) -> None:
    if launch := tilings.in_sweeps(systems, floor) or tilings.one_pass(systems, floor):
        arguments = systems.argument(operands), by_value([flags], launch.tiling)
        kernel(launch.program, "solve")(launch.grid, launch.block, arguments)
        return

    launch, side = tilings.in_levels(systems, floor), programs.block_side(systems.reach)
    rows, axis = launch.parts * side, int(not systems.interleaved)
    shape = (systems.count, rows) if axis else (rows, systems.count)
    interfaces = cupy.empty((4 * side + 1, *shape), systems.dtype)
    strides, drives = (
        (rows, 1) if axis else (1, systems.count),
        cupy.zeros(systems.count, np.uint32),
    )
    levels = (
        systems.argument(operands),
        by_value([flags], launch.tiling),
        by_value([interfaces.data.ptr, drives.data.ptr], indices(systems.count * rows, *strides)),
    )
    kernel(launch.program, "reduce")(launch.grid, launch.block, levels)
    # The shorter system's diagonal shrinks with its length, and its rounding errors do not.
    shorter, floor = list(interfaces), min(floor * launch.program.macro("ROWS"), 2**-6)
    _solve_fast(systems_of(shorter, axis, systems.periodic), shorter, flags, floor)
    kernel(launch.program, "expand")(launch.grid, launch.block, levels)


def _solve_by_rotations(
    systems: Systems, operands: Sequence[Array], chosen: Array, tolerance: float
) -> tuple[Array, Array]:
    """Return the systems that may be singular, which only pivoting decides, and the grown ones."""
    program, dtype = programs.banded_rotations(systems.dtype, systems.reach), systems.dtype
    side, run, threads = 2 * systems.reach, program.macro("RUN"), program.macro("THREADS")
    # A rotation shrinks the last pivot by the root of the length, beside an elimination.
    floor = 4 * max(16 * float(np.finfo(dtype).eps), tolerance / systems.n**0.5)
    count, struct = len(chosen), systems.argument(operands)
    findings = cupy.zeros((count, 4), np.uint32)

    def solve(length: int, ties: int, unknowns: int) -> None:
        parts, pointers = -(-length // run), [chosen.data.ptr, ties, unknowns, findings.data.ptr]
        stage = by_value(pointers, indices(count, length) + np.float64(floor).tobytes())
        launch, row = ((-(-count * parts // threads),), (threads,)), count * parts * side
        merged = cupy.empty((2 * side + 2, row), dtype)
        starts = merged.data.ptr + (2 * side + 1) * row * dtype.itemsize
        kernel(program, "condense")(*launch, (struct, stage, merged, starts))
        if parts > 1:
            solve(parts, merged.data.ptr, starts)
        kernel(program, "expand")(*launch, (struct, stage, starts))

    solve(systems.n, 0, 0)
    doubtful, undefined, grown, _ = findings.get().T
    if not (doubtful.any() or grown.any()):
        return (), np.empty(0, np.int64)
    numbers = chosen.get()
    return cupy.asarray(numbers[doubtful > undefined]), numbers[grown > doubtful + undefined]


def _solve_pivoting(
    systems: Systems, operands: Sequence[Array], chosen: Array, tolerance: float
) -> tuple[Breakdown | None, Array]:
    program = programs.banded_pivoting(systems.dtype, systems.reach, systems.periodic)
    entries = systems.n * (2 * systems.reach * (1 + systems.periodic) + 2)
    at_once = min(len(chosen), max(1, _SCRATCH_BYTES // (entries * systems.dtype.itemsize)))
    scratch = cupy.empty(at_once * entries, systems.dtype)
    vanished = cupy.empty(len(chosen), np.int64)
    for start in range(0, len(chosen), at_once):
        these = chosen[start : start + at_once]
        arguments = these, len(these), np.float64(tolerance), scratch, vanished[start:]
        kernel(program, "solve")(
            (-(-len(these) // 64),), (64,), (systems.argument(operands), *arguments)
        )

    pivots = vanished.get()
    if (pivots == -1).all():
        return None, np.empty(0, np.int64)
    numbers, singular = chosen.get(), np.flatnonzero(pivots >= 0)
    flat, grown = systems.in_c_order(numbers[singular]), numbers[pivots == _GROWN]
    if not singular.size:
        return None, grown
    return Breakdown(int(flat.min()), int(pivots[singular[flat.argmin()]])), grown
