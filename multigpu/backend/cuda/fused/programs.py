"""The programs of kernels/stacks, and how each deals matrices to lanes. This needs no GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum
from functools import cache
from itertools import cycle

from multigpu.backend.cuda.programs import DTYPES, Program, expm
from multigpu.backend.protocol import DType

SMALL, BLOCKED = 32, 256
"""Up to these sides a matrix takes a part of a warp, and a block."""
LARGEST_JACOBI = 56
"""Beyond this order cuSOLVER's eigensolver is the faster."""
PANEL_STEPS, PANEL_WIDTH = ("lu_panel", "cholesky_panel", "substitute_panel"), 16
_BYTES_IN_A_LANE = 272
_SHARED_BYTES = 47 * 2**10

Shape = tuple[int, int]


class Kind(Enum):
    """What solve.cu does with its matrix."""

    GENERAL, SYMMETRIC, HERMITIAN, DEFINITE, LOWER, UPPER, INVERSE = range(7)


class SvdJob(Enum):
    VALUES, VECTORS, LEAST_SQUARES = range(3)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _lanes_for_rows(m: int, n: int, dtype: DType) -> int:
    """Return the fewest lanes that hold a matrix's rows, since a shuffle then serves more rows."""
    rows_in_a_lane = max(1, _BYTES_IN_A_LANE // (n * dtype.itemsize))
    return power_of_two_from(-(-m // rows_in_a_lane))


def _of_teams(file: str, dtype: DType, lanes: int, tiles: list[Shape], **macros: int) -> Program:
    """A block has as many warps as their tiles leave room for, up to four."""
    packets = sum(m * (-(-n * dtype.itemsize // 16) | (lanes > 1)) + 7 for m, n in tiles)
    warps = max(1, min(4, _SHARED_BYTES // (32 // lanes * 16 * packets)))
    return Program(f"stacks/{file}", dtype, (*macros.items(), ("LANES", lanes), ("WARPS", warps)))


@cache
def cholesky(n: int, dtype: DType) -> Program:
    return _of_teams("cholesky.cu", dtype, _lanes_for_rows(n, n, dtype), [(n, n)], N=n)


@cache
def lu(m: int, n: int, dtype: DType, *, factors: bool) -> Program:
    lanes = _lanes_for_rows(m, n, dtype)
    return _of_teams("lu.cu", dtype, lanes, [(m, n)], M=m, N=n, FACTORS=int(factors))


@cache
def solve(n: int, dtype: DType, kind: Kind) -> Program:
    return _of_teams(
        "solve.cu", dtype, _lanes_for_rows(n, n, dtype), [(n, n)], N=n, KIND=kind.value
    )


@cache
def solve_vector(n: int, dtype: DType) -> Program:
    return _of_teams("solve_vector.cu", dtype, _lanes_for_rows(n, n, dtype), [(n, n)], N=n)


@cache
def matmul(m: int, k: int, n: int, dtype: DType, *, chain: bool = False) -> Program:
    entries = max(m * k, k * n, m * n)
    lanes = min(32, power_of_two_from(-(-entries * dtype.itemsize // 128)))
    widths = (1 << bits for bits in range(lanes.bit_length()))
    across = min(widths, key=lambda width: -(-m * width // lanes) + -(-n // width))
    tiles = [(m, k), (k, n), (m, n)][: 2 if max(m, n) <= k else 3]
    return _of_teams(
        "matmul.cu", dtype, lanes, tiles, M=m, K=k, N=n, ACROSS=across, CHAIN=int(chain)
    )


@cache
def eigh(n: int, dtype: DType, *, vectors: bool) -> Program:
    lanes = power_of_two_from(max(n, 2))
    return _of_teams("eigh.cu", dtype, lanes, [(n + 2, n)], N=n, VECTORS=int(vectors))


@cache
def svd(m: int, n: int, dtype: DType, job: SvdJob) -> Program:
    k = min(m, n)
    lanes = power_of_two_from(max(k, 2))
    return _of_teams("svd.cu", dtype, lanes, [(m, n), (k + 1, k)], M=m, N=n, JOB=job.value)


@cache
def expm_frechet(n: int, dtype: DType, *, tensor: bool) -> tuple[Program, int]:
    """Return the program, and how many matrices a block takes.

    The teams are those of the exponential's strips, but up to 5 x 5 a thread takes each row.
    """
    strips = expm(max(n, 8), dtype, tensor=tensor)
    assert strips is not None
    (_, _, macros), per_block = strips
    if n <= 5:
        macros, per_block = (*macros, ("N", n)), per_block * (32 // n)
    return Program("expm_frechet.cu", dtype, macros), per_block


@cache
def rolled(program: Program) -> Program:
    """Return the build for a small stack, which is another only if this one compiles slowly."""
    name, macros = program.file.removeprefix("stacks/"), dict(program.macros)
    if name not in ("cholesky.cu", "lu.cu", "solve.cu", "solve_vector.cu", "narrow_bands.cu"):
        return program
    side = macros.get("N") or 2 * macros["M"]
    is_slow = side * macros.get("M", side) * (3 if program.dtype.kind == "c" else 1) > 256
    return program._replace(macros=(*program.macros, ("ROLLED", 1))) if is_slow else program


@cache
def triangle(sides: int, dtype: DType) -> Program:
    shape = ("SIDES", sides), ("LANES", 32), ("WARPS", 1 if dtype.itemsize == 16 else 2)
    return Program("stacks/triangle.cu", dtype, shape)


@cache
def tensor_matmul(m: int, k: int, n: int, dtype: DType) -> Program:
    """A warp's tile is TALL by WIDE of the tensor instruction's, which is 16 by 8."""
    run, is_real = math.gcd(k, n, 16 // dtype.itemsize), dtype.kind == "f"
    tall = 2 if is_real and m >= 64 and m % 32 == 0 else 1
    widest = 64 if is_real and run < 4 and 32 < n <= 56 else 32 if is_real else 16
    wide = run * -(-n // (8 * run * -(-n // widest)))
    shape = {"M": m, "K": k, "N": n, "RUN": run, "TALL": tall, "WIDE": wide, "AHEAD": 4 // run}
    launch = ("WARPS", 4), ("BLOCKS_PER_SM", 4 if tall * wide <= 4 else 3)
    return Program("stacks/tensor_matmul.cu", dtype, (*shape.items(), *launch))


def workspace(dtype: DType) -> Program:
    return Program("stacks/workspace.cu", dtype)


@cache
def panels(name: str, dtype: DType) -> Program:
    shape = ("STEP", PANEL_STEPS.index(name)), ("WIDTH", PANEL_WIDTH), ("LANES", 32), ("WARPS", 1)
    return Program("stacks/panels.cu", dtype, shape)


@cache
def large_svd(m: int, dtype: DType) -> Program:
    slots = power_of_two_from(-(-m // 32))
    shape = ("DEPTH", slots), ("THREADS", min(128 * slots, 512)), ("LANES", 32), ("WARPS", 1)
    return Program("stacks/large_svd.cu", dtype, shape)


@cache
def large_eigh(dtype: DType) -> Program:
    shape = ("LARGEST", LARGEST_JACOBI), ("THREADS", 192), ("LANES", 32), ("WARPS", 1)
    return Program("stacks/large_eigh.cu", dtype, shape)


@cache
def norm(m: int, n: int, dtype: DType, *, frobenius: bool, flat: bool) -> Program:
    lanes = power_of_two_from(-(-m * n * dtype.itemsize // 64) if flat else n)
    lanes = min(lanes, 32 if lanes <= 512 else 256) if flat else lanes
    shape = {"M": m, "N": n, "LANES": lanes, "THREADS": 256 if lanes <= 32 else lanes}
    kind = ("FROBENIUS", int(frobenius)), ("FLAT", int(flat))
    return Program("stacks/norm.cu", dtype, (*shape.items(), *kind))


@cache
def narrow_bands(m: int, sides: int, dtype: DType, *, blocks: bool) -> Program:
    shape = ("M", m), ("SIDES", sides), ("BLOCKS", int(blocks))
    return Program(
        "stacks/narrow_bands.cu", dtype, (*shape, ("LANES", power_of_two_from(2 * m)), ("WARPS", 2))
    )


def wide_bands(dtype: DType) -> Program:
    return Program("stacks/wide_bands.cu", dtype)


def tensor_programs() -> Iterator[Program]:
    """These need FP64 tensor cores."""
    yield from (tensor_matmul(n, n, n, dtype) for dtype in DTYPES for n in (33, 64))
    yield expm_frechet(16, DTYPES[2], tensor=True)[0]


def some_programs() -> Iterator[Program]:
    """There is a program for each shape, so the shapes take turns, and the largest are all here."""
    sides, kinds, jobs = cycle((1, 2, 3, 4, 7, 9, 12)), cycle(Kind), cycle(SvdJob)
    for dtype in DTYPES:
        is_real = dtype.kind == "f"
        yield norm(next(sides), 9 * next(sides), dtype, frobenius=is_real, flat=is_real)
        yield from (large_svd(100, dtype), cholesky(next(sides), dtype))
        yield from (solve(next(sides), dtype, next(kinds)) for _ in range(2))
        yield lu(next(sides), next(sides), dtype, factors=True)
        yield lu(n := next(sides), n, dtype, factors=False)
        yield matmul(next(sides), next(sides), next(sides), dtype)
        yield from (wide_bands(dtype), narrow_bands(3, 2, dtype, blocks=is_real))
        yield eigh(next(sides), dtype, vectors=dtype.itemsize == 8)
        yield svd(next(sides), next(sides), dtype, next(jobs))
    widest = DTYPES[-1]
    yield from (solve_vector(11, widest), matmul(3, 3, 3, widest, chain=True))
    yield matmul(5, 5, 1, DTYPES[0], chain=True)
    yield from (expm_frechet(n, DTYPES[1], tensor=False)[0] for n in (3, 8))
    for dtype in (DTYPES[0], widest):
        yield from (
            workspace(dtype),
            large_eigh(dtype),
            *(panels(name, dtype) for name in PANEL_STEPS),
        )
    yield from (triangle(1, DTYPES[0]), triangle(4, widest), matmul(SMALL, SMALL, SMALL, widest))
    yield rolled(solve(SMALL, widest, Kind.DEFINITE))
    yield from (solve(SMALL, widest, Kind.GENERAL), svd(SMALL, SMALL, widest, SvdJob.VECTORS))
