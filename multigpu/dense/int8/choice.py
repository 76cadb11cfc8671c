"""The choice between integers and float64, by the device's rates and its memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.int8 import DEEPEST
from multigpu.backend.protocol import BackendName, DType
from multigpu.dense.int8.residues import LEAST_TERMS, SHRINKINGS, Residues, Room
from multigpu.dense.matrix.grid import Grid
from multigpu.runtime.execution.placement import Int8Setting
from multigpu.runtime.monitoring.telemetry import flops_in

DEPTHS = 16384, 12288, 8192, 6144, 4096, 2048
"""A longer inner dimension spreads the cost of joining further, but needs more memory."""
_BLOCK_COLUMNS, _SHARE = 8, 3 / 4
"""Beside so many block columns for the steps themselves, that share of the free memory may go."""


class Need(NamedTuple):
    """What a loop would need at some depth."""

    rooms: Sequence[Room]
    typical: tuple[float, float, float]
    """The sizes of one of its products."""
    copies: Sequence[int] = ()
    """The bytes of each further array that it holds at once."""
    scratch: bool = True
    """Whether it splits its right factors tile by tile."""


def may_gain(setting: Int8Setting, backend: BackendName, dtype: DType, terms: int) -> bool:
    """Whether a product of so many multiply-adds is worth asking the device about."""
    is_large = backend == "cuda" and flops_in(dtype, terms) >= LEAST_TERMS
    return bool(setting and dtype.char in "dD" and terms and (is_large or setting == "always"))


def affordable(
    grid: Grid,
    dtype: DType,
    shape: tuple[int, int],
    depths: Iterable[int],
    need_at: Callable[[int], Need],
) -> Iterator[tuple[Residues, Sequence[int]]]:
    """Yield, deepest first, the residues that fit and are faster on all ranks, with their copies.

    `shape` bounds a rank's results. All ranks must pass the same.
    """
    placement, depths = grid.placement, sorted(set(depths), reverse=True)
    terms = math.prod(shape) * max(depths, default=0)
    if not may_gain(placement.int8, placement.backend, dtype, terms):
        return
    spare = _spare(grid, sum(shape) / 2 * min(placement.block, *shape) * dtype.itemsize)
    for depth, shrinking in product(depths, SHRINKINGS):
        rooms, typical, copies, scratch = need_at(depth)
        residues = Residues(grid, dtype, shape, depth, rooms, scratch, shrinking)
        fits = residues.nbytes + sum(copies) <= spare and residues.padded(depth) <= DEEPEST
        if _on_all(grid, fits and residues.is_faster(*typical)):
            yield residues, copies


def chosen(grid: Grid, *question: Any) -> Residues | None:
    """Return the first of `affordable` that all ranks can allocate."""
    for residues, copies in affordable(grid, *question):
        if grid.paged:
            grid.pager.lend(residues.nbytes + sum(copies))
        if _on_all(grid, _allocates(residues, copies)):
            return residues
    return None


def _spare(grid: Grid, block_column: float) -> float:
    if grid.paged:
        return grid.pager.lendable
    used, free = grid.backend.memory()
    return _SHARE * (min(free, grid.placement.capacity - used) - _BLOCK_COLUMNS * block_column)


def _allocates(residues: Residues, copies: Sequence[int]) -> bool:
    """A pool's free memory may lie in pieces that are too small."""
    try:
        residues.allocate()
        _ = [residues.grid.backend.xp.empty(nbytes, "u1") for nbytes in copies]
    except MemoryError:
        return False
    return True


def _on_all(grid: Grid, is_true: bool) -> bool:
    return not grid.world.allreduce(np.array([int(not is_true)]), largest=True)[0]
