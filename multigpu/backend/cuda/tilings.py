"""Choosing the band kernel, and the shape of its launch, for a layout of systems."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from multigpu.backend.cuda import programs
from multigpu.backend.cuda.programs import Access, Program
from multigpu.backend.cuda.systems import Systems, tiling

_SECTOR_BYTES, _LINE_BYTES = 32, 128
SHORT_ORDERS = (16, 32)
"""These have so few levels of reduction that more threads with fewer rows each are faster."""
SWEPT_FROM = 2**14
"""With a thread for each, fewer systems do not keep the memory busy."""
_ALL, _SIDES = slice(None), slice(-2, None)


class Launch(NamedTuple):
    program: Program
    grid: tuple[int]
    block: tuple[int]
    tiling: bytes
    parts: int


def _bits(count: int) -> int:
    """The exponent of the least power of two that is at least `count`."""
    return (count - 1).bit_length()


def _across(systems: Systems, width: int) -> int:
    """Interleaved systems are taken side by side, `width` bytes of them: as a power of two."""
    if not systems.interleaved:
        return 0
    return min(_bits(width // systems.dtype.itemsize), _bits(systems.count))


def _fit(systems: Systems, along: int, choices: tuple[int, ...]) -> tuple[int, int] | None:
    """The threads and the `across` of the smallest block that holds whole systems.

    It reads whole lines of memory if it can, and whole sectors at least.
    """
    for width in (_LINE_BYTES, _LINE_BYTES // 2, _SECTOR_BYTES):
        across = _across(systems, width)
        for threads in choices[:1] if width == _LINE_BYTES else choices:
            if 1 << along + across <= threads:
                return threads, across
    return None


def _whole_systems(
    systems: Systems, program: Program, rows: int, along: int, across: int, floor: float
) -> Launch:
    threads = program.macro("THREADS")
    teams = -(-systems.count >> across)
    grid = -(-(teams << along + across) // threads)
    return Launch(
        program,
        (grid,),
        (threads,),
        tiling(rows, 1 << along, along, across, floor),
        1 << along,
    )


@lru_cache(maxsize=256)
def one_pass(systems: Systems, floor: float) -> Launch | None:
    """For kernels/banded.cu, or None if the systems are too long."""
    side = programs.block_side(systems.reach)
    rows = -(-systems.n // side)
    lengths, threads = programs.banded_shapes(systems.dtype, systems.reach)
    if rows in SHORT_ORDERS and not systems.interleaved:
        lengths = tuple(length for length in lengths if length <= 4)
    along = _bits(-(-rows // lengths[-1]))
    if not (fit := _fit(systems, along, threads)):
        return None
    length = next(length for length in lengths if length << along >= rows)
    full = systems.n == side * length << along and length in programs.FULL_LENGTHS
    access = systems.access(_ALL, full=full, staging=not fit[1])
    is_staged = systems.access(_ALL, full=False, staging=not fit[1]) is Access.STAGED
    if is_staged and systems.dtype.char == "d" and side == 1 and length >= 6 and along >= 8:
        # So large a block has its multiprocessor to itself, and fewer threads wait less for it.
        along, access, fit = along - 1, Access.STAGED, (fit[0] // 2, 0)
        length = -(-rows >> along)
    program = programs.banded(systems.dtype, systems.reach, length, fit[0], access, along, fit[1])
    return _whole_systems(systems, program, rows, along, fit[1], floor)


@lru_cache(maxsize=256)
def in_sweeps(systems: Systems, floor: float) -> Launch | None:
    """For kernels/banded_sweep.cu, or None if that does not apply or one pass is faster."""
    if not systems.interleaved or systems.periodic or systems.count < SWEPT_FROM:
        return None
    whole = one_pass(systems, floor)
    if whole and systems.dtype.itemsize << whole.program.macro("ACROSS_BITS") > _SECTOR_BYTES:
        return None
    access = systems.access(_ALL, full=systems.n % programs.SWEPT_ROWS == 0, staging=False)
    program = programs.banded_sweep(systems.dtype, systems.reach, access)
    threads, parts = program.macro("THREADS"), -(-systems.n // programs.SWEPT_ROWS)
    grid = -(-systems.count // threads)
    return Launch(program, (grid,), (threads,), tiling(systems.n, parts, 0, 0, floor), parts)


@lru_cache(maxsize=256)
def in_levels(systems: Systems, floor: float) -> Launch:
    """For kernels/banded_long.cu."""
    side = programs.block_side(systems.reach)
    length = programs.banded_shapes(systems.dtype, systems.reach)[0][-1]
    access = systems.access(_ALL, full=systems.n % (side * length) == 0, staging=False)
    program = programs.banded_long(systems.dtype, systems.reach, access)
    threads, rows = program.macro("THREADS"), -(-systems.n // side)
    parts, across = -(-rows // length), _across(systems, 64)
    along = _bits(threads) - across
    grid = -(-systems.count >> across) * -(-parts // ((1 << along) - 1))
    return Launch(program, (grid,), (threads,), tiling(rows, parts, along, across, floor), parts)


@lru_cache(maxsize=256)
def one_matrix(systems: Systems, floor: float) -> Launch | None:
    """For kernels/tridiagonal_shared.cu, or None if that does not apply."""
    if not systems.one_matrix or systems.reach > 1 or systems.periodic:
        return None
    length, threads = programs.shared_shapes(systems.dtype)
    along = _bits(-(-systems.n // length))
    if not (fit := _fit(systems, along, threads)):
        return None
    staging = not fit[1] and fit[0] == threads[0]  # larger blocks lack the shared memory
    access = systems.access(
        _SIDES, full=not staging and systems.n == length << along, staging=staging
    )
    program = programs.tridiagonal_shared(systems.dtype, fit[0], access)
    return _whole_systems(systems, program, systems.n, along, fit[1], floor)
