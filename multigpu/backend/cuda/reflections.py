"""Householder reflections across a stack, by two kernels that take any strides.

As array expressions they need some twenty of CuPy's kernels, and a first call compiles them all.
"""

from __future__ import annotations

import cupy

from multigpu.backend import columnwise
from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import Array

_LONGEST = 2**12
"""A kernel gives a vector one thread block at most, which is too little for a longer one."""
_ENTRIES_PER_LANE = 4


def reflections_for(a: Array) -> columnwise.Reflections:
    return (_ByKernels if max(a.shape[1:]) <= _LONGEST else columnwise.Reflections)(cupy)


class _ByKernels(columnwise.Reflections):
    def make(self, x: Array, tau: Array) -> None:
        _launch("make_reflections", x.shape, x, tau)

    def apply(self, packed: Array, tau: Array, c: Array) -> None:
        count, length, columns = c.shape
        _launch("apply_reflections", (count * columns, length, columns), packed, tau, c)


def _launch(name: str, sizes: tuple[int, ...], *arrays: Array) -> None:
    """Launch a kernel, given `sizes` that start with the number of vectors and their length."""
    vectors, length, threads = *sizes[:2], programs.REFLECTION_THREADS
    if not vectors:
        return
    lanes = min(1 << ((length - 1) // _ENTRIES_PER_LANE).bit_length(), threads)
    strided = [v for x in arrays for v in (x, *(stride // x.itemsize for stride in x.strides))]
    grid, block = (-(-vectors * lanes // threads),), (lanes, threads // lanes)
    kernel(programs.reflections(arrays[0].dtype), name)(grid, block, (*sizes, *strided))
