"""Cutting arrays for reading and writing. No choice depends on the workers, so a job that resumes
on others makes the same chunks."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, TypeVar

from multigpu.runtime.data.regions import Region
from multigpu.runtime.execution.plan import Chunks

Shape = tuple[int, ...]
Item = TypeVar("Item")
Result = TypeVar("Result")

CHUNK_BYTES = 2**27
"""What one task reads."""
PIECE_BYTES = 2**24
"""What one of its threads reads or writes at once."""
_THREADS = 8


def grown(
    shape: Shape, unit: Shape, itemsize: int, axes: Iterable[int], whole: Iterable[int], most: int
) -> Shape:
    """`unit` with its `whole` axes complete, doubled along `axes` in turn up to `most` bytes."""
    sizes = [min(size, step) for size, step in zip(shape, unit, strict=True)]
    for axis in whole:
        sizes[axis] = shape[axis]
    if not math.prod(shape):
        return shape
    for axis in axes:
        while sizes[axis] < shape[axis]:
            larger = min(2 * sizes[axis], shape[axis])
            if math.prod(sizes) // sizes[axis] * larger * itemsize > most:
                return tuple(sizes)
            sizes[axis] = larger
    return tuple(sizes)


def regular(chunks: Chunks) -> Shape:
    """The one shape of chunk that is nearest to these."""
    return tuple(statistics.median_high(list(filter(None, sizes)) or [1]) for sizes in chunks)


def piece_of(chunk: Shape, shape: Shape, itemsize: int) -> Shape:
    """A shape whose tiles never cross from one chunk to the next. Stacks keep matrices whole."""
    sizes = [max(1, size) for size in chunk]
    while math.prod(sizes) * itemsize > PIECE_BYTES:
        free = [i for i, n in enumerate(sizes) if n > 1 and (n % 2 == 0 or chunk[i] >= shape[i])]
        if not free:
            break
        axis = free[0] if free[0] < len(sizes) - 2 else max(free, key=sizes.__getitem__)
        sizes[axis] = -(-sizes[axis] // 2)
    return tuple(sizes)


def tiles(region: Region, tile: Shape) -> list[Region]:
    """The parts into which a grid of tiles, starting at the origin, cuts a region."""
    along = (
        [
            slice(max(start, span.start), min(start + step, span.stop))
            for start in range(span.start - span.start % step, span.stop, step)
        ]
        for span, step in zip(region, tile, strict=True)
    )
    return list(product(*along))


def whole_of(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def within(part: Region, region: Region) -> tuple[Any, ...]:
    """The index of `part` in an array that holds `region`."""
    pairs = zip(part, region, strict=True)
    return *(slice(p.start - r.start, p.stop - r.start) for p, r in pairs), ...


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """One thread cannot keep a fast disk busy."""
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(_THREADS, "multigpu-files") as pool:
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)
