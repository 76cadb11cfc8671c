"""The sizes of a matrix that is on the workers, and a private copy of one that is in range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, Array, Backend, DType
from multigpu.backend.select import to_host
from multigpu.dense.combination import Term, combine
from multigpu.dense.loading import first_not_finite
from multigpu.dense.setting import Setting
from multigpu.errors import not_finite
from multigpu.runtime.data.regions import Region, regions_of
from multigpu.runtime.execution.plan import Plan

Mirror = Literal["T", "C"]
"""How the upper triangle follows from the lower."""

_IN_RANGE = 16
"""Matrices whose largest entry is within 2 to this power of 1 are left unscaled."""


class Sizes(NamedTuple):
    """Of each column, on the host. A sum is NaN or infinite if an entry is."""

    sums: Array
    squares: Array
    largest: Array
    diagonal: Array

    @property
    def one_norm(self) -> float:
        return float(self.sums.max(initial=0))

    @property
    def frobenius(self) -> float:
        return math.sqrt(self.squares.sum())


def survey(
    on: Setting, function: Callable[..., Any], a: Array, *alike: Array
) -> list[tuple[Region, Any]]:
    """The small result of ``function(backend, region, chunk, ...)`` for each chunk.

    The arrays must be at the setting's site, and have the same chunks.
    """

    def build(plan: Plan) -> list[tuple[Region, Any]]:
        first, *others = sources = [plan.source(x) for x in (a, *alike)]
        regions = dict(zip(first.blocks, regions_of(first.chunks), strict=True))
        largest = math.prod(map(max, first.chunks)) * a.dtype.itemsize * (1 + len(others))
        most, handles = max(1, plan.capacity // (4 * largest + 1)), []
        for worker in dict.fromkeys(holder for _, holder in first.blocks.values()):
            own = [place for place, (_, holder) in first.blocks.items() if holder == worker]
            for these in (own[i : i + most] for i in range(0, len(own), most)):
                chunks = [source.blocks[place][0] for place in these for source in sources]
                where = [regions[place] for place in these]
                handles.append(
                    plan.call(_survey, function, where, plan.inline(_listed, *chunks), on=worker)
                )
        return [pair for some in plan.fetch(plan.finish(handles)) for pair in some]

    return on.executor.run("survey", build)


def _listed(*chunks: Array) -> list[Array]:
    return list(chunks)


def _survey(
    backend: Backend, function: Callable[..., Any], regions: list[Region], chunks: list[Array]
) -> list[tuple[Region, Any]]:
    each = len(chunks) // len(regions)
    return [
        (
            region,
            function(backend, region, *map(backend.asarray, chunks[i * each : (i + 1) * each])),
        )
        for i, region in enumerate(regions)
    ]


def measure(on: Setting, a: Array, name: str | None = None) -> Sizes:
    """Given the matrix's `name`, refuse NaN and infinity."""
    totals, diagonal = np.zeros((3, a.shape[1])), np.zeros(min(a.shape), a.dtype)
    spoiled = []
    for (rows, columns), (sizes, own, bad) in survey(on, _sizes, a):
        with np.errstate(all="ignore"):
            totals[:2, columns] += sizes[:2]
        totals[2, columns] = np.maximum(totals[2, columns], sizes[2])
        diagonal[max(rows.start, columns.start) :][: len(own)] = own
        spoiled += bad
    if name and spoiled:
        column, row, value = min(spoiled, key=lambda entry: entry[:2])
        raise not_finite(name, value, row, column)
    return Sizes(totals[0], totals[1], totals[2], diagonal)


def _sizes(backend: Backend, region: Region, chunk: Array) -> tuple[Array, Array, list[Any]]:
    (rows, columns), sizes = region, backend.sizes(chunk)
    diagonal = to_host(chunk.diagonal(rows.start - columns.start)).copy()
    if found := first_not_finite(chunk, sizes[0]):
        j, i, value = found
        return sizes, diagonal, [(columns.start + j, rows.start + i, value)]
    return sizes, diagonal, []


def scales_for(largest: Array, dtype: DType, within: int = _IN_RANGE) -> Array:
    """Powers of two that bring these sizes near 1, where squares and float32 are safe."""
    limits = np.finfo(dtype)
    exponent = np.frexp(np.minimum(largest, limits.max))[1]
    exponent = np.clip(exponent * (abs(exponent) > within), limits.minexp + 2, -limits.minexp - 2)
    return np.ldexp(1.0, -exponent)


class Scaled(NamedTuple):
    """A private copy of a matrix, times `scale`."""

    array: Array
    scale: float
    sizes: Sizes


def read(on: Setting, a: Array, mirror: Mirror | None = None) -> Scaled:
    """A checked copy. With `mirror`, only the lower triangle of `a` is read."""
    halves = Term(a, band=LOWER), Term(a, trans=mirror or "N", band=STRICTLY_UPPER)
    terms, then = (
        halves if mirror else [Term(a)],
        drop_imaginary_diagonal if mirror == "C" else None,
    )
    copy = combine(on, a.shape, *terms, then=then)
    return Scaled(copy, 1, measure(on, copy, "a"))


def in_range(on: Setting, a: Scaled, within: int = _IN_RANGE) -> Scaled:
    """Entries that are negligible beside the largest may underflow."""
    if (scale := float(scales_for(a.sizes.largest.max(initial=0), on.dtype, within))) == 1:
        return a
    copy = combine(on, a.array.shape, Term(a.array, scale))
    return Scaled(copy, scale, measure(on, copy))


def drop_imaginary_diagonal(backend: Backend, region: Region, columns: Array) -> None:
    if columns.dtype.kind == "c":
        index = backend.xp.arange(columns.shape[1])
        columns[region[1].start + index, index] = columns[region[1].start + index, index].real
