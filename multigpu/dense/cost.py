"""What a dense call will take, so that it can be placed, paged or refused before it starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from multigpu.backend.protocol import DType
from multigpu.dense.matrix.chunks import Operand
from multigpu.dense.matrix.distribution import whole_columns
from multigpu.runtime.execution.placement import Demand, Placement, Style
from multigpu.runtime.monitoring.telemetry import flops_in

_BLOCK_COLUMNS, _BLOCK_ROWS, _GATHERED = 6, 3, 4
"""A rank's buffers for the steps in flight take about so many of its block columns. Several rows
of ranks add block rows, twice as many with pivoting, which also gathers panels at full height."""


class Cost(NamedTuple):
    """What a run will take, roughly, beside its results."""

    shape: tuple[int, int]
    """The shape of its main matrix."""
    matrices: float
    """Its memory at the peak, in matrices of that shape. With 0 it reads its operands in place."""
    flops: float
    """Its flops in real arithmetic, by which progress is shown."""
    style: Style = "cubic"
    scratch: int = 0
    """Further block columns of full height, which its steps hold on a GPU until they end."""

    def demand(self, dtype: DType) -> Demand:
        nbytes = max(self.matrices, 1) * math.prod(self.shape) * dtype.itemsize
        return Demand(self.shape, nbytes, self.style, flops_in(dtype, self.flops), self.scratch)

    def bytes_on_a_rank(
        self,
        placement: Placement,
        dtype: DType,
        operands: Sequence[Operand],
        results: Sequence[tuple[int, int]],
    ) -> tuple[int, int]:
        """Return the most that a rank allocates, and the part of it that cannot be paged."""
        (rows, columns), (p, q), block = self.shape, placement.grid, placement.block
        given = sum(map(math.prod, results))
        copied = sum(
            math.prod(x.tiling.shape) for x in operands if self._copies(x, placement, dtype)
        )
        others = [x.tiling.shape for x in operands if not x.streamed]
        if len(operands) == 2 == len(others) + 1 and are_small(placement, dtype, *others, *results):
            copied = 0  # A product then takes each tile as it is computed.
        # Results are in whole columns, so on several rows of ranks they are copied too.
        entries = self.matrices * rows * columns + given + max(given * (p > 1), copied)
        pivoted, ranks = self.style == "pivoted" or (self.style == "tall" and q > 1), p * q
        if self.matrices and (pivoted or self.style == "cubic"):  # Some ranks may own no block.
            ranks = max(1, min(p, -(-rows // block)) * min(q, -(-columns // block)))

        panel = rows * min(columns, block)
        # A few right-hand sides leave the panels where they are.
        moves = columns > block and not placement.whole and entries > panel / p
        at_once = _BLOCK_COLUMNS * panel / p * moves + _GATHERED * panel * (p > 1 and pivoted)
        need = entries / ranks + (at_once + self.scratch * panel * moves) * (p * q > 1)
        if moves and p > 1:
            need += _BLOCK_ROWS * (1 + pivoted) * min(rows, block) * columns / q
        return int(dtype.itemsize * need), int(dtype.itemsize * at_once)

    def _copies(self, operand: Operand, placement: Placement, dtype: DType) -> bool:
        if self.matrices:
            return False
        if operand.streamed or operand.dtype != dtype or placement.grid[0] > 1:
            return True
        if self.style == "in place" or placement.grid[1] == 1:
            return False
        own, wanted = operand.tiling, whole_columns(placement, operand.tiling.shape).tiling()
        return own.columns != wanted.columns or bool((own.owners != wanted.owners).any())


def are_small(placement: Placement, dtype: DType, *shapes: tuple[int, int]) -> bool:
    """Whether every rank can hold these matrices whole, beside its other work."""
    return 8 * dtype.itemsize * sum(map(math.prod, shapes)) <= placement.capacity
