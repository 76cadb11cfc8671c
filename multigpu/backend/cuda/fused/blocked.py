"""Stacks of matrices up to 256 x 256: kernels of warps or blocks, and panels around cuBLAS."""

from __future__ import annotations

from enum import Enum

import cupy
import numpy as np

from multigpu.backend.cuda import blas
from multigpu.backend.cuda.eigh import eigh as cusolver_eigh
from multigpu.backend.cuda.fused import programs
from multigpu.backend.cuda.fused.launch import NO_OPERAND, Launches
from multigpu.backend.cuda.fused.programs import Kind
from multigpu.backend.cuda.systems import by_value, indices
from multigpu.backend.entries import IN_RANGE
from multigpu.backend.fused_protocol import Fused
from multigpu.backend.protocol import Array

_DETERMINANT_BYTES, _SHARED_BYTES = 32, 46 * 2**10
_MOST_SIDES_IN_PLACE, _SIDES_AT_ONCE = 8, 4
"""More right-hand sides are worth a copy of the triangle, and products by cuBLAS."""
_PROBES = {32: 12, 64: 2}
"""These go with `MARGIN` in workspace.cu."""


class Read(Enum):
    """What `gather` makes of a matrix. The last two mirror its lower triangle."""

    WHOLE, UPPER, UNIT_UPPER, SYMMETRIC, HERMITIAN = range(5)


class _Workspace:
    """Row-major matrices, each followed in the same rows by `sides` more columns."""

    def __init__(
        self, stack: Launches, handle: int, a: Array, sides: int = 0, *, padded: bool = True
    ) -> None:
        self.stack, self.handle, self.program = stack, handle, programs.workspace(a.dtype)
        self.m, self.n = a.shape[-2:]
        self.width = self.n + sides
        self.pitch = self.width + padded * (-self.width % (32 // a.itemsize))
        self.array = stack.empty(self.m, self.pitch)
        self.norms = stack.empty(dtype=np.finfo(a.dtype).dtype)
        sizes = indices(self.m, self.n, self.width, self.pitch)
        self._struct = by_value([self.array.data.ptr], sizes)
        step, end = programs.PANEL_WIDTH, min(self.m, self.n)
        self.panels = [range(start, min(start + step, end)) for start in range(0, end, step)]

    def run(self, name: str, threads: int, *arguments: object) -> None:
        is_panel = name in programs.PANEL_STEPS
        program = programs.panels(name, self.array.dtype) if is_panel else self.program
        self.stack.of_blocks(program, name, min(threads, 256), self._struct, *arguments)

    def gather(
        self, a: Array, read: Read, b: Array = None, k: int = 0, *, conjugate: bool = False
    ) -> None:
        sides = NO_OPERAND if b is None else self.stack.operand(b)
        matrices = self.stack.operand(a), read.value, int(conjugate)
        self.run("gather", self.width, *matrices, sides, k, self.norms)

    def subtract(self, rows: range, inner: range, columns: range, *, adjoint: bool = False) -> None:
        """W[rows, columns] -= W[rows, inner] W[inner, columns], or W[inner, rows]^H times that."""

        def block(down: range, across: range) -> blas.Blocks:
            first = (down.start * self.pitch + across.start) * self.array.itemsize
            return blas.Blocks(self.array.data.ptr + first, self.pitch, self.m * self.pitch)

        if rows and inner and columns:
            left = block(inner, rows) if adjoint else block(rows, inner)
            operands = left, block(inner, columns), block(rows, columns)
            sizes = self.stack.count, len(rows), len(inner), len(columns)
            blas.gemm_stack(self.handle, self.array.dtype, sizes, -1, *operands, 1, adjoint=adjoint)

    def factor_lu(self, *, keeps_l: bool = False) -> tuple[Array, Array]:
        """Return where each row came from, and the determinants. The sides become L^-1 P b."""
        origins = self.stack.empty(self.m, dtype=np.int32)
        products = cupy.empty(self.stack.count * _DETERMINANT_BYTES, np.uint8)
        for k in self.panels:
            swapped_from = 0 if keeps_l else k.start
            self.run("lu_panel", self.m - k.start, k.start, swapped_from, origins, products)
            self.subtract(range(k.stop, self.m), k, range(k.stop, self.width))
        return origins, products

    def factor_definite(self) -> None:
        """Overwrite A = U^H U with U. The sides become U^-H b."""
        for k in self.panels:
            self.subtract(k, range(k.start), range(k.start, self.width), adjoint=True)
            self.run("cholesky_panel", min(self.width - k.stop, 128), k.start)

    def solution(self, k: int, *, reverse: bool = False, inverse: bool = False) -> Fused:
        """Solve with the upper triangle."""
        sides, out = range(self.n, self.width), self.stack.empty(self.n, k)
        for panel in reversed(self.panels):
            self.subtract(panel, range(panel.stop, self.n), sides)
            self.run("substitute_panel", min(len(sides), 128), panel.start)
        self.run("scatter", len(sides), k, int(reverse), int(inverse), self.norms, out)
        return self.stack.finish(out)


def cholesky(stack: Launches, handle: int, upper: bool, a: Array) -> Fused:
    # The transpose of A is conj(L) L^T, so its U is the transpose of L.
    work = _Workspace(stack, handle, a, padded=False)
    work.gather(a.swapaxes(-2, -1), Read.UPPER, conjugate=upper)
    work.factor_definite()
    return stack.finish(work.array if upper else work.array.swapaxes(-2, -1))


def lu(stack: Launches, handle: int, a: Array, factors: tuple[Array, Array, Array]) -> None:
    work = _Workspace(stack, handle, a)
    work.gather(a, Read.WHOLE)
    origins, _ = work.factor_lu(keeps_l=True)
    work.run("split", max(a.shape[-2:]), origins, *factors)


def determinant(stack: Launches, handle: int, a: Array, values: Array, logs: Array | int) -> None:
    work = _Workspace(stack, handle, a)
    work.gather(a, Read.WHOLE)
    _, products = work.factor_lu()
    stack.run(work.program, "determinant", (-(-stack.count // 64),), 64, products, values, logs)


def inv(stack: Launches, handle: int, a: Array) -> Fused:
    work = _Workspace(stack, handle, a, n := a.shape[-1])
    work.gather(a, Read.WHOLE, None, n)
    work.factor_lu()
    return work.solution(n, inverse=True)


def solve(stack: Launches, handle: int, kind: Kind, a: Array, b: Array) -> Fused:
    probes, k = _PROBES[np.finfo(a.dtype).bits], b.shape[-1]
    read = {Kind.GENERAL: Read.WHOLE, Kind.SYMMETRIC: Read.SYMMETRIC}.get(kind, Read.HERMITIAN)
    work = _Workspace(stack, handle, a, k + probes)
    work.gather(a, read, b, k)
    if kind is Kind.DEFINITE:
        work.factor_definite()
    else:
        work.factor_lu()
    return work.solution(k)


def solve_triangular(
    stack: Launches, handle: int, kind: Kind, a: Array, b: Array, *, conjugate: bool, unit: bool
) -> Fused:
    (n, k), lower = b.shape[-2:], kind is Kind.LOWER
    if k <= _MOST_SIDES_IN_PLACE:
        sides, out = 1 if k == 1 else _SIDES_AT_ONCE, stack.empty(n, k)
        options = int(not lower), int(conjugate), int(unit)
        arguments = stack.operand(a), stack.operand(b), n, k, *options, out
        stack.of_teams(programs.triangle(sides, a.dtype), "solve", *arguments, parts=-(-k // sides))
        return stack.finish(out)
    if lower:  # With its rows and columns reversed, it is upper.
        a, b = a[..., ::-1, ::-1], b[..., ::-1, :]
    work = _Workspace(stack, handle, a, k)
    work.gather(a, Read.UNIT_UPPER if unit else Read.UPPER, b, k, conjugate=conjugate)
    return work.solution(k, reverse=lower)


def eigh(stack: Launches, handle: int, vectors: bool, a: Array) -> Fused | None:
    n = a.shape[-1]
    shared = (1 + vectors) * (n + n % 2) * (n + n % 2 + 1) * a.itemsize
    if n > programs.LARGEST_JACOBI or shared > _SHARED_BYTES:
        return _eigh_by_cusolver(stack, handle, vectors, a)
    w, v = stack.empty(n, dtype=np.finfo(a.dtype).dtype), stack.empty(n, n) if vectors else 0
    program, arguments = programs.large_eigh(a.dtype), (stack.operand(a), n, w, v)
    stack.run(program, "eigh", (stack.count,), program.macro("THREADS"), *arguments, shared=shared)
    return stack.finish(*(w, v)[: 1 + vectors])


def _eigh_by_cusolver(stack: Launches, handle: int, vectors: bool, a: Array) -> Fused | None:
    """Give cuSOLVER the whole stack, unless any matrix needs scaling or is not finite."""
    work = _Workspace(stack, 0, a, padded=False)
    work.gather(a, Read.HERMITIAN, conjugate=True)
    norms = work.norms.get()
    is_in_range = (norms >= work.n / 2**IN_RANGE) & (norms < 2**IN_RANGE)
    if not (is_in_range | (norms == 0)).all() or stack.flags.verdict():
        return None
    v = work.array.swapaxes(-2, -1)
    w = cusolver_eigh(handle, work.array.reshape(-1, work.n, work.n).swapaxes(1, 2), vectors)
    return Fused([w.reshape(*stack.batch, work.n), v][: 1 + vectors], None)


def matmul(stack: Launches, a: Array, b: Array) -> Fused:
    (m, k), n = a.shape[-2:], b.shape[-1]
    program, out = programs.tensor_matmul(m, k, n, a.dtype), stack.empty(m, n)
    tiles = -(-m // (16 * program.macro("TALL"))) * -(-n // (8 * program.macro("WIDE")))
    warps, arguments = program.macro("WARPS"), (stack.operand(a), stack.operand(b), out)
    stack.run(program, "matmul", (-(-stack.count * tiles // warps),), 32 * warps, *arguments)
    return stack.finish(out)


def svd(stack: Launches, vectors: bool, a: Array) -> Fused:
    if wide := a.shape[-2] < a.shape[-1]:
        a = a.swapaxes(-2, -1)
    m, n = a.shape[-2:]
    work, s = stack.empty(n, m + n * vectors), stack.empty(n, dtype=np.finfo(a.dtype).dtype)
    pair = (stack.empty(n, m), stack.empty(n, n)) if vectors else (0, 0)
    program = programs.large_svd(m, a.dtype)
    stack.of_blocks(
        program, "svd", program.macro("THREADS"), stack.operand(a), m, n, work, s, *pair
    )
    if not vectors:
        return stack.finish(s)
    transposed, right = reversed(pair) if wide else pair
    return stack.finish(s, cupy.swapaxes(transposed, -2, -1), right)
