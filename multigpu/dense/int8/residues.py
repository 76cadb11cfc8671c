"""A rank's buffers of residues, and their products, real or complex."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from multigpu.backend.int8 import MODULI, padded
from multigpu.backend.protocol import Array, DType
from multigpu.dense.matrix.grid import Grid

TILE = 16384, 2048
"""The 32-bit sums of so many entries of a result are held at once, on each stream."""
SHRINKINGS = 1, 4
"""Where memory is short, a tile with fewer rows loses less speed than a shorter depth would."""
_STREAMS = 3
LEAST_TERMS = 2**36
"""Below so many multiply-adds, not even the device's rates are measured."""
_SPLIT_TO_JOIN, _LATENCY, _MARGIN = 0.5, 1.5e-3, 1.05
"""Splitting an entry costs that share of joining one, and the host adds so many seconds."""


class Split(NamedTuple):
    """Rows as residues, with their scales. A complex left factor has two planes, and all else one.

    The planes are [re, im] and [im, -re]. Times the first plane of other rows, they give the two
    parts of the product with those rows' conjugates.
    """

    planes: Array
    scales: Array

    def part(self, rows: slice, depth: slice = slice(None)) -> Split:
        return Split(self.planes[:, :, rows, depth], self.scales[rows])


class Room(NamedTuple):
    """A buffer for so many rows of a left or a right factor, in `panels` of this `width`."""

    rows: int
    width: int
    left: bool = True
    panels: int = 1


class Residues:
    """It serves one loop, whose results on a rank are at most of `shape`.

    All its memory is taken beforehand, so that a loop which has begun with it can finish.
    """

    def __init__(
        self,
        grid: Grid,
        dtype: DType,
        shape: tuple[int, int],
        depth: int,
        rooms: Sequence[Room],
        scratch: bool,
        shrinking: int,
    ) -> None:
        self.grid, self.depth, self._units = grid, depth, grid.backend.int8
        self.parts, self._streams = 1 + (dtype.kind == "c"), 1 if grid.paged else _STREAMS
        self.tile = min(TILE[0] // shrinking, shape[0]), min(TILE[1], shape[1])
        self._shapes = [
            (self.parts if x.left else 1, x.rows, x.panels * self.padded(x.width))
            for x in (*rooms, *[Room(self.tile[1], depth, left=False)] * self._streams * scratch)
        ]
        self._entries = len(MODULI) * math.prod(map(padded, self.tile))
        self._turns: dict[int, int] = {}

    def padded(self, width: int) -> int:
        """Return the depth of the residues of so many columns."""
        return self.parts * padded(width)

    @property
    def nbytes(self) -> int:
        return len(MODULI) * sum(map(math.prod, self._shapes)) + 4 * self._entries * self._streams

    def allocate(self) -> None:
        self._buffers = [self._units.empty(*shape) for shape in self._shapes]
        self._sums = [self.grid.backend.xp.empty(self._entries, "i4") for _ in range(self._streams)]

    def buffer(self, room: int, scales: Array, width: int | None = None) -> Split:
        """Return one of the rooms, cut to these rows and perhaps to one narrower panel."""
        depth = None if width is None else self.padded(width)
        return Split(self._buffers[room][:, :, : len(scales), :depth], scales)

    def scratch(self, scales: Array, width: int) -> Split:
        """Return the current stream's room for one tile of a right factor."""
        return self.buffer(-1 - self._turn(), scales, width)

    def _turn(self) -> int:
        return self._turns.setdefault(self._units.stream_id(), len(self._turns))

    def split(
        self, x: Array, out: Split, *, conjugate: bool = False, squares: Array = None
    ) -> None:
        planes, scales = out
        if self.parts == 1:
            self._units.split(x, scales, planes[0], squares)
            return
        first, second = np.s_[..., : (half := padded(x.shape[1]))], np.s_[..., half:]
        self._units.split(x.real, scales, planes[0][first], squares)
        self._units.split(x.imag, -scales if conjugate else scales, planes[0][second], squares)
        if len(planes) > 1:
            self._units.split(x.imag, scales, planes[1][first])
            self._units.split(x.real, -scales, planes[1][second])

    def multiply(self, alpha: int, left: Split, right: Split, beta: int, out: Array) -> None:
        """out = alpha left right^H + beta out"""
        targets = (out,) if self.parts == 1 else (out.real, out.imag)
        for columns, rows in product(*map(tiles, out.shape[::-1], self.tile[::-1])):
            ours, theirs = left.part(rows), right.part(columns)
            scales, sums = (ours.scales, theirs.scales), self._sums[self._turn()]
            for plane, target in enumerate(targets):
                factors = ours.planes[plane], theirs.planes[0]
                self._units.multiply(alpha, factors, scales, beta, target[rows, columns], sums)

    def is_faster(self, m: float, n: float, k: float) -> bool:
        if self.grid.placement.int8 == "always":
            return bool(m and n and k)
        if (terms := m * n * k * self.parts**2) < LEAST_TERMS:
            return False
        rates, passes = self._units.rates(), m * n + _SPLIT_TO_JOIN * (m * self.parts + n) * k
        seconds = terms * rates.int8 + passes * self.parts * rates.join + _LATENCY
        return _MARGIN * seconds < terms * rates.float64


def await_older_steps(grid: Grid) -> None:
    """Wait for all steps but this one and the last, so that two buffers can be used in turn."""
    while len(grid.in_flight) > 2:
        grid.in_flight.pop(0).wait()


def tiles(size: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, size)) for start in range(0, size, most)]
