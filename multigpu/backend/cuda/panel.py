"""The LU of a tall panel, by halving it down to leaves that fit the GPU's registers.

cuSOLVER passes over the whole height for every few columns. Here a leaf is read and written once,
and the rest of the work is products. Every other rank of a grid waits for this step.
"""

from __future__ import annotations

from functools import cache

import cupy
import numpy as np

from multigpu.backend.cuda import blas, programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.cuda.programs import PANEL_BLOCKS, PANEL_SOLVED, PANEL_THREADS, Program
from multigpu.backend.protocol import Array

_MAIL_BYTES = 2 * PANEL_BLOCKS * 33 * 16
_BLOCK, _WARPS = (PANEL_THREADS,), PANEL_THREADS // 32


@cache
def _most_blocks(device: int) -> int:
    """A leaf's blocks wait for each other, so they leave multiprocessors for NCCL's kernels."""
    count = cupy.cuda.Device(device).attributes["MultiProcessorCount"]
    return min(PANEL_BLOCKS, count - min(16, count // 4))


def program_for(a: Array) -> Program | None:
    """Return the program with the widest leaves that hold the panel's height, if there is one."""
    threads = PANEL_THREADS * _most_blocks(a.device.id)
    return next((p for p in programs.panels(a.dtype) if len(a) <= threads * p.macro("ROWS")), None)


class Factoring:
    """Queues one panel's work. `handle` is cuBLAS's, and must not round to TF32."""

    def __init__(self, handle: int, program: Program, a: Array) -> None:
        self._handle, self._a, self._lda = handle, a, leading_dimension(a)
        self._width, self._rows = program.macro("WIDTH"), program.macro("ROWS") * PANEL_THREADS
        self._factor, self._swap, self._substitute = (
            kernel(program, name).kernel
            for name in ("factor_leaf", "swap_beside", "solve_unit_lower")
        )
        self._mail = cupy.zeros(_MAIL_BYTES, np.uint8)
        self.pivots = cupy.empty(a.shape[1], np.int64)

    def factor(self, start: int, stop: int) -> None:
        """Factor these columns from the diagonal down, and make their swaps in all the others."""
        if stop - start <= self._width:
            self._leaf(start, stop - start)
            return
        middle = self._middle(start, stop)
        self.factor(start, middle)
        self._solve(start, middle, slice(middle, stop))
        self._subtract(slice(middle, None), slice(start, middle), slice(middle, stop))
        self.factor(middle, stop)

    def _middle(self, start: int, stop: int) -> int:
        return start + -(-(stop - start) // (2 * self._width)) * self._width

    def _leaf(self, first: int, count: int) -> None:
        height, others = len(self._a), self._a.shape[1] - count
        leaf, blocks = (
            (self._a, self._lda, first, count, self.pivots),
            -((first - height) // self._rows),
        )
        # A cooperative launch starts all the blocks together, or else fails.
        self._factor(
            (blocks,), _BLOCK, (*leaf, height, self._mail), enable_cooperative_groups=blocks > 1
        )
        if others:
            self._swap((-(-others // _WARPS),), _BLOCK, (*leaf, others))

    def _solve(self, start: int, stop: int, columns: slice) -> None:
        """A[start:stop, columns] becomes a block of U. cuBLAS would take a launch for 16 rows."""
        if stop - start > PANEL_SOLVED:
            middle = self._middle(start, stop)
            self._solve(start, middle, columns)
            self._subtract(slice(middle, stop), slice(start, middle), columns)
            self._solve(middle, stop, columns)
            return
        l, b = self._a[start:, start:], self._a[start:stop, columns]
        self._substitute((-(-b.shape[1] // _WARPS),), _BLOCK, (l, b, self._lda, *b.shape))

    def _subtract(self, rows: slice, inner: slice, columns: slice) -> None:
        a = self._a
        blas.gemm(
            self._handle, -1, a[rows, inner], a[inner, columns], 1, a[rows, columns], ("N", "N")
        )
