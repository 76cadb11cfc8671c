"""Products of general matrices in integers, where that is as accurate as float64.

Rounding a row changes it by a small part of its length, so an entry's error is relative to the
lengths of its row and column, where float64's is relative to the sum of the moduli of its terms.
The cosine between the moduli of the row and those of the column is the ratio of the two. Each one's
angle to the constant vector follows from its 1-norm and its length, and the angle between them is
at most the sum of those. If that cannot prove the cosine large, the product is left to float64.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import cycle
from typing import NamedTuple

import numpy as np

from multigpu.backend.int8 import integer_scales
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.dense.blas.strided import multiply
from multigpu.dense.int8.choice import DEPTHS, Need, affordable, chosen
from multigpu.dense.int8.residues import Residues, Room, Split, await_older_steps, tiles
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid

_WIDEST_ANGLE = math.acos(1 / 16)
"""That is 86 degrees. Normally distributed entries give 74, and a random matrix's LU up to 85."""
_RANGE = 2.0**450
"""Within it and its reciprocal, no square that matters overflows or underflows."""
_WIDE_BLOCK, _LEAST_PANELS = 4096, 6


class Right(NamedTuple):
    """A right factor, with its columns' scales if integers are accurate enough for it."""

    y: Array
    scales: Array


class Left:
    """A left factor, which is split once for all the right ones."""

    def __init__(self, residues: Residues, x: Array, split: Split, angle: float) -> None:
        self._residues, self._x, self._split, self._angle = residues, x, split, angle

    def measured(self, y: Array) -> Right:
        """The host waits for `y`."""
        backend = self._residues.grid.backend
        lengths, angle = _survey(backend, y)
        fits = self._angle + angle <= _WIDEST_ANGLE
        return Right(y, backend.asarray(integer_scales(lengths)) if fits else None)

    def multiply(
        self, alpha: int, right: Right, beta: int, out: Array, rows: slice = slice(None)
    ) -> None:
        """out = alpha x[rows] y + beta out"""
        residues, (y, scales) = self._residues, right
        if scales is None:
            multiply(residues.grid.backend, self._x[rows], y, beta, out, alpha)
            return
        for columns in tiles(y.shape[1], residues.tile[1]):
            split = residues.scratch(scales[columns], len(y))
            residues.split(y[:, columns].T, split, conjugate=True)
            residues.multiply(alpha, self._split.part(rows), split, beta, out[:, columns])
        residues.grid.counter.add_flops(out, 2 * out.size * len(y), int8=True)


class Products:
    """It serves a loop that adds products to one matrix."""

    def __init__(self, residues: Residues) -> None:
        self.depth, self._residues, self._rooms = residues.depth, residues, cycle(range(2))

    @classmethod
    def into(
        cls, c: DistributedMatrix, depths: Iterable[int], *, copies: bool = False
    ) -> Products | None:
        """Return None if float64 is better. With `copies`, the loop copies each pair of factors."""
        m, n = c.distribution.largest_share()

        def need_at(depth: int) -> Need:
            sizes = [side * depth * c.dtype.itemsize for side in (m, n)] * min(c.grid.size, 2)
            return Need([Room(m, depth)] * 2, (m, n, depth), sizes * 2 * copies)

        residues = chosen(c.grid, c.dtype, (m, n), depths, need_at)
        return cls(residues) if residues else None

    def left(self, x: Array, columns: int) -> Left | None:
        """Split `x` for products with so many columns, unless float64 is better. The host waits."""
        residues, grid = self._residues, self._residues.grid
        await_older_steps(grid)
        if not residues.is_faster(len(x), columns, x.shape[1]):
            return None
        lengths, angle = _survey(grid.backend, x.T)
        if not angle < _WIDEST_ANGLE:
            return None
        scales = grid.backend.asarray(integer_scales(lengths))
        residues.split(x, split := residues.buffer(next(self._rooms), scales, x.shape[1]))
        return Left(residues, x, split, angle)


def wide_block(grid: Grid, shape: tuple[int, int], dtype: DType) -> int | None:
    """Return the wider block at which a lone GPU's LU gains from integers, if there is one."""
    block, (m, n) = _WIDE_BLOCK, shape
    if grid.size > 1 or grid.paged or min(shape) < _LEAST_PANELS * block:
        return None
    factor = [m * block * dtype.itemsize] * -(-n // block)  # It is yet to be allocated.
    need = Need([Room(m, block)] * 2, (m / 2, n / 2, block), factor)
    return block if any(affordable(grid, dtype, shape, [block], lambda _: need)) else None


def powers_gain(grid: Grid, a: Array, matrices: int) -> bool:
    """Whether a lone device gains from integers in powers of `a`, beside so many such matrices."""
    n = len(a)

    def need_at(depth: int) -> Need:
        return Need([Room(n, depth)] * 2, (n, n, depth), [a.nbytes] * matrices)

    if not any(affordable(grid, a.dtype, a.shape, (min(depth, n) for depth in DEPTHS), need_at)):
        return False
    return sum(_survey(grid.backend, x)[1] for x in (a, a.T)) <= _WIDEST_ANGLE


def _survey(backend: Backend, x: Array) -> tuple[Array, float]:
    """Return the columns' lengths, and their moduli's widest angle to the constant vector.

    Columns of zeros do not count, and the angle is infinite for entries that are out of range.
    """
    sums, squares, largest = backend.sizes(x)
    lengths, filled = np.sqrt(squares), sums != 0
    if not (np.isfinite(sums).all() and (abs(np.log2(largest[filled])) < math.log2(_RANGE)).all()):
        return lengths, math.inf
    return lengths, math.acos((sums[filled] / lengths[filled] / len(x) ** 0.5).min(initial=1))
