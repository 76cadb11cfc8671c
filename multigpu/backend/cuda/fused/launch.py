"""Passing a stack to the kernels of kernels/stacks, and learning which matrices they doubt."""

from __future__ import annotations

import math
from functools import lru_cache

import cupy

from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.flags import Flags
from multigpu.backend.cuda.fused.programs import rolled
from multigpu.backend.cuda.programs import Program
from multigpu.backend.cuda.systems import by_value, indices
from multigpu.backend.fused_protocol import Fused
from multigpu.backend.protocol import Array, DType

Shape = tuple[int, ...]

NO_OPERAND = by_value([0], indices(*[0] * 7))
MOST_ROLLED = 256
"""So few matrices leave most of a GPU idle, and are not worth seconds of compiling."""


@lru_cache(maxsize=1024)
def _layout(
    batch: Shape, core: int, shape: Shape, strides: Shape, itemsize: int, start: int
) -> bytes | None:
    """Return an `Operand` after its pointer, or None if its batch needs more than two axes."""
    steps = [stride // itemsize * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    leading = [0] * (len(batch) + core - len(shape)) + steps[:-core]
    block, row, column = [0, *steps[-core:]][-3:]
    axes: list[tuple[int, int]] = []
    for size, step in zip(reversed(batch), reversed(leading), strict=True):
        if axes and step == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, step))
    if len(axes) > 2:
        return None
    (extent, inner), (_, outer), *_ = [*axes, (0, 0), (0, 0)]
    m, n = shape[-2:]
    packet = math.gcd(n * itemsize, 16)
    is_aligned = (
        math.gcd(packet, start, *(step * itemsize for step in (inner, outer, block))) == packet
    )
    packed = is_aligned and (row, column) == (n * (m > 1), n > 1)
    return indices(outer, inner, extent * (len(axes) > 1), block, row, column, packed)


class Launches:
    """The kernels that work on one stack, with its flags."""

    def __init__(self, batch: Shape, dtype: DType, *, growth: bool = False) -> None:
        self.batch, self.dtype, self.count = batch, dtype, math.prod(batch)
        self.flags, self._copies = Flags(self.count, growth=growth), list[Array]()
        self.is_small = self.count <= MOST_ROLLED
        self._struct = by_value([self.flags.address], indices(self.count))

    def operand(self, x: Array, core: int = 2) -> Array:
        """Return the argument for a stack whose axes before the last `core` broadcast."""
        layout = _layout(self.batch, core, x.shape, x.strides, x.itemsize, x.data.ptr % 16)
        if layout is None:
            self._copies.append(cupy.broadcast_to(x, (*self.batch, *x.shape[-core:])).copy())
            return self.operand(self._copies[-1], core)
        return by_value([x.data.ptr], layout)

    def target(self, x: Array, core: int) -> Array:
        """Return the argument for a stack that is written, and so cannot be copied."""
        layout = _layout(self.batch, core, x.shape, x.strides, x.itemsize, x.data.ptr % 16)
        assert layout is not None
        return by_value([x.data.ptr], layout)

    def empty(self, *shape: int, dtype: DType | type | None = None) -> Array:
        return cupy.empty((*self.batch, *shape), dtype or self.dtype)

    def of_teams(self, program: Program, name: str, *arguments: object, parts: int = 1) -> None:
        """Give each matrix to a team, or to one in each of so many `parts`."""
        threads = 32 * program.macro("WARPS")
        blocks = -(-self.count * program.macro("LANES") // threads)
        program = rolled(program) if self.is_small and parts == 1 else program
        self.run(program, name, (blocks, parts), threads, *arguments)

    def of_blocks(self, program: Program, name: str, threads: int, *arguments: object) -> None:
        """Give each matrix to a block, of whole warps."""
        self.run(program, name, (self.count,), 32 * max(-(-threads // 32), 1), *arguments)

    def run(
        self, program: Program, name: str, grid: Shape, threads: int, *rest: object, shared: int = 0
    ) -> None:
        kernel(program, name)(grid, (threads,), (self._struct, *rest), shared_mem=shared)

    def finish(self, *results: Array) -> Fused:
        """Wait for the kernels."""
        return Fused(list(results), self.flags.raised() if self.flags.verdict() else None)
