"""Which kernel source, under which macros, serves which problem.

This needs no GPU library, so every program can be listed and compiled where there is no GPU.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import DType
from multigpu.backend.taylor import polynomial

DTYPES = tuple(np.dtype(char) for char in "fdFD")
OPTIONS = ("--std=c++17",)


class Program(NamedTuple):
    file: str
    dtype: DType
    macros: tuple[tuple[str, float], ...] = ()

    def macro(self, name: str) -> int:
        return int(dict(self.macros)[name])

    def source(self) -> str:
        """One self-contained text, since CuPy's disk cache does not look into included files."""
        real = "double" if np.finfo(self.dtype).bits == 64 else "float"
        macros = (("REAL", real), ("IS_COMPLEX", int(self.dtype.kind == "c")), *self.macros)
        return "".join(f"#define {name} {value}\n" for name, value in macros) + _read(self.file)


def _read(file: str) -> str:
    text = (files(__package__) / "kernels" / file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), text, flags=re.MULTILINE)


def _program(file: str, dtype: DType, **macros: float) -> Program:
    return Program(file, dtype, tuple(macros.items()))


def matrices(dtype: DType) -> Program:
    return Program("matrices.cu", dtype)


@cache
def expm(n: int, dtype: DType, *, tensor: bool) -> tuple[Program, int] | None:
    """The fused kernel for n x n matrices and how many a block takes, or None if they are too big.

    `tensor` says whether the device has FP64 tensor cores.
    """
    degree, radius = polynomial(dtype)
    if n <= 4 and n * n * dtype.itemsize <= 128:
        program = _program("expm_thread.cu", dtype, N=n, THREADS=64, DEGREE=degree, RADIUS=radius)
        return program, 64
    if n > (64 if tensor and dtype.kind == "f" else 32):
        return None
    tiles = -(-n // 8)
    per_block = 4 if tiles == 1 else 1
    program = _program(
        "expm_strips.cu",
        dtype,
        TILES=tiles,
        THREADS=32 * tiles * per_block,
        TENSOR=int(tensor),
        DEGREE=degree,
        RADIUS=radius,
    )
    return program, per_block


@cache
def tridiagonal(dtype: DType) -> tuple[Program, ...]:
    """The one-pass kernels, from the smallest capacity (ROWS * THREADS unknowns) to the largest."""
    shapes = {
        4: [(4, 256, 4), (8, 512, 1)],
        8: [(4, 256, 3), (8, 512, 1)],
        16: [(4, 256, 2), (8, 256, 1)],
    }[dtype.itemsize]
    return tuple(
        _program("tridiagonal.cu", dtype, ROWS=rows, THREADS=threads, BLOCKS_PER_SM=blocks)
        for rows, threads, blocks in shapes
    )


@cache
def tridiagonal_long(dtype: DType) -> Program:
    return _program("tridiagonal_long.cu", dtype, ROWS=8, THREADS=128)


def banded_pivoting(dtype: DType, *, periodic: bool) -> Program:
    return _program("banded_pivoting.cu", dtype, PERIODIC=int(periodic))


def every_program(*, tensor: bool) -> Iterator[Program]:
    for dtype in DTYPES:
        yield matrices(dtype)
        yield from {fused[0] for n in range(1, 129) if (fused := expm(n, dtype, tensor=tensor))}
        yield from tridiagonal(dtype)
        yield tridiagonal_long(dtype)
        yield from (banded_pivoting(dtype, periodic=periodic) for periodic in (False, True))
