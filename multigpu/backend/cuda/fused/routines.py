"""The fused kernels of each function of stacks, chosen by the size of the matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import cupy
import numpy as np

from multigpu.backend.cuda.fused import blocked, programs, small
from multigpu.backend.cuda.fused.launch import Launches
from multigpu.backend.cuda.fused.programs import BLOCKED, SMALL, Kind
from multigpu.backend.fused_protocol import Batch, Fused, Triangle
from multigpu.backend.protocol import Array

_KINDS = {"gen": Kind.GENERAL, "sym": Kind.SYMMETRIC, "her": Kind.HERMITIAN, "pos": Kind.DEFINITE}
_SIDES_FOR_A_MATRIX = 1024
"""A block takes all of a matrix's right-hand sides, so few matrices with many would idle a GPU."""
_ENOUGH_BLOCKS, _TRIANGLE_FOR_A_WARP = 128, 24
_TENSOR_SIDES = {"f": (32, 256), "d": (25, 64), "F": (25, 256), "D": (16, 112)}
"""Between these sides, products are fastest by kernels/stacks/tensor_matmul.cu."""


def _side(*stacks: Array) -> int:
    return max(size for x in stacks for size in x.shape[-2:])


def _suits_blocks(batch: Batch, a: Array, b: Array) -> bool:
    busy = b.shape[-1] <= _SIDES_FOR_A_MATRIX or math.prod(batch) >= _ENOUGH_BLOCKS
    return _side(a) <= BLOCKED and busy and b.shape[-1] < 2**22


def _suits_tensor_cores(a: Array, b: Array) -> bool:
    least, most = _TENSOR_SIDES[a.dtype.char]
    if min(*a.shape[-2:], b.shape[-1]) < least or _side(a, b) > most:
        return False
    return all(x.flags.c_contiguous and x.data.ptr % 16 == 0 for x in (a, b))


class CudaFused:
    """See `FusedStacks`."""

    def __init__(self, handles: Callable[[str], int], *, tensor: bool) -> None:
        self._handles, self._handle, self._tensor = handles, partial(handles, "blas"), tensor

    def cholesky(self, batch: Batch, upper: bool, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        if _side(a) > SMALL:
            return blocked.cholesky(Launches(batch, a.dtype), self._handle(), upper, a)
        return small.cholesky(Launches(batch, a.dtype), upper, a)

    def lu(self, batch: Batch, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        stack, (m, n), k = Launches(batch, a.dtype), a.shape[-2:], min(a.shape[-2:])
        factors = stack.empty(m, dtype=np.int64), stack.empty(m, k), stack.empty(k, n)
        if _side(a) > SMALL:
            blocked.lu(stack, self._handle(), a, factors)
        else:
            small.lu(stack, a, factors)
        return stack.finish(*factors)

    def determinant(self, batch: Batch, logarithm: bool, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        stack = Launches(batch, a.dtype)
        results = stack.empty(), stack.empty(dtype=np.finfo(a.dtype).dtype) if logarithm else 0
        if _side(a) > SMALL:
            blocked.determinant(stack, self._handle(), a, *results)
        else:
            small.determinant(stack, a, *results)
        return stack.finish(*results[: 1 + logarithm])

    def inv(self, batch: Batch, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        if _side(a) > SMALL:
            return blocked.inv(Launches(batch, a.dtype), self._handle(), a)
        return small.inv(Launches(batch, a.dtype), a)

    def solve(self, batch: Batch, kind: str, a: Array, b: Array) -> Fused | None:
        if _side(a) <= SMALL:
            return small.solve(Launches(batch, a.dtype), _KINDS[kind], a, b)
        if _suits_blocks(batch, a, b):
            return blocked.solve(Launches(batch, a.dtype), self._handle(), _KINDS[kind], a, b)
        return None

    def solve_triangular(self, batch: Batch, how: Triangle, a: Array, b: Array) -> Fused | None:
        transposed, options = how.trans != "N", {"conjugate": how.trans == "C", "unit": how.unit}
        kind = Kind.LOWER if how.lower != transposed else Kind.UPPER
        a = a.swapaxes(-2, -1) if transposed else a
        # A team reads whole matrices, and would leave all but one lane idle.
        suits_a_warp = b.shape[-1] == 1 and _side(a) >= _TRIANGLE_FOR_A_WARP and a.itemsize >= 8
        if _side(a) <= SMALL and not suits_a_warp:
            return small.solve(Launches(batch, a.dtype), kind, a, b, **options)
        if _suits_blocks(batch, a, b):
            stack = Launches(batch, a.dtype)
            return blocked.solve_triangular(stack, self._handle(), kind, a, b, **options)
        return None

    def matmul(self, batch: Batch, a: Array, b: Array) -> Fused | None:
        if self._tensor and _suits_tensor_cores(a, b):
            return blocked.matmul(Launches(batch, a.dtype), a, b)
        if _side(a, b) > SMALL:
            return None
        stack = Launches(batch, a.dtype)
        return stack.finish(small.matmul(stack, a, b))

    def takes_sequences(self, a: Array) -> bool:
        return _side(a) <= SMALL

    def chain(self, a: Array) -> Array:
        return small.chain(Launches(a.shape[:-3], a.dtype), a)

    def advance(self, a: Array, start: Array, out: Array) -> None:
        small.advance(Launches(out.shape[:-3], a.dtype), a, start, out)

    def expm_frechet(self, batch: Batch, both: bool, a: Array, e: Array) -> Fused | None:
        if _side(a) > SMALL:
            return None
        return small.expm_frechet(Launches(batch, a.dtype), both, a, e, tensor=self._tensor)

    def eigh(self, batch: Batch, vectors: bool, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        if _side(a) > SMALL:
            return blocked.eigh(Launches(batch, a.dtype), self._handles("solver"), vectors, a)
        return small.eigh(Launches(batch, a.dtype), vectors, a)

    def svd(self, batch: Batch, vectors: bool, a: Array) -> Fused | None:
        if _side(a) <= SMALL:
            return small.svd(Launches(batch, a.dtype), vectors, a)
        # cuSOLVER gives a matrix the whole GPU, and so is faster for a few large ones.
        if _side(a) <= BLOCKED and math.prod(batch) >= (min(a.shape[-2:]) / 64) ** 2:
            return blocked.svd(Launches(batch, a.dtype), vectors, a)
        return None

    def lstsq(self, batch: Batch, cutoff: float, a: Array, b: Array) -> Fused | None:
        return small.lstsq(Launches(batch, a.dtype), cutoff, a, b) if _side(a) <= SMALL else None

    def pinv(self, batch: Batch, cutoff: float, a: Array) -> Fused | None:
        return self.lstsq(batch, cutoff, a, None)

    def norm(self, batch: Batch, kind: str, a: Array) -> Fused | None:
        if _side(a) > BLOCKED:
            return None
        stack, (m, n) = Launches(batch, a.dtype), a.shape[-2:]
        if kind == "rows" or (kind == "fro" and a.strides[-2] < a.strides[-1]):
            a, m, n = a.swapaxes(-2, -1), n, m
        flat = kind == "fro" and a.strides[-2:] == (n * a.itemsize, a.itemsize)
        program = programs.norm(m, n, a.dtype, frobenius=kind == "fro", flat=flat)
        out, threads = stack.empty(dtype=np.finfo(a.dtype).dtype), program.macro("THREADS")
        blocks = -(-stack.count * program.macro("LANES") // threads)
        stack.run(program, "norms", (blocks,), threads, stack.operand(a), out)
        return stack.finish(out)


def product(a: Array, b: Array) -> Array:
    """Queue the products of two stacks of one dtype that broadcast, and check nothing."""
    if _side(a, b) > SMALL or not (a.size and b.size):
        return cupy.matmul(a, b)
    return small.matmul(Launches(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.dtype), a, b)
