"""A sparse matrix as row blocks on the workers, and the making of one.

Every task here is pure, so Dask can make a lost block again if its input can be had.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import to_host
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.operands import common_dtype
from multigpu.runtime.plan import Handle, Plan
from multigpu.runtime.site import Where
from multigpu.sparse import csr
from multigpu.sparse.block import Block, Box, Halo, whole_rows
from multigpu.sparse.csr import Blocksize
from multigpu.sparse.partition import Census, Edges, column_edges, ranges

Held = tuple[Handle, str]
"""A `Box` of whole rows, and its worker."""


class Tally(NamedTuple):
    nnz: int
    nbytes: int
    ghosts: list[int]
    """How many of them each rank holds."""


@dataclass(frozen=True, eq=False)
class Spread:
    site: Where
    shape: tuple[int, int]
    dtype: DType
    blocksize: Blocksize | None
    edges: Edges
    shares: Edges
    """The edges of the columns."""
    workers: Sequence[str]
    blocks: Sequence[Handle]
    halos: Sequence[Handle]
    tallies: Sequence[Tally]

    @property
    def nnz(self) -> int:
        return sum(tally.nnz for tally in self.tallies)

    def homes(self, plan: Plan) -> list[str]:
        """Each block's worker, or another if that one is out of use; all different if possible."""
        spare = [w for w in plan.workers if w not in self.workers] + [*plan.workers] * len(
            self.edges
        )
        return [w if w in plan.workers else spare.pop(0) for w in self.workers]

    def each(self, plan: Plan, function: Callable[..., Any], *args: object) -> list[Handle]:
        """``function(backend, block, *args)``. Of a list, each block gets its own item."""
        calls = []
        for rank, (block, worker) in enumerate(zip(self.blocks, self.homes(plan), strict=True)):
            own = (x[rank] if isinstance(x, list) else x for x in args)
            calls.append(plan.call(function, block, *own, on=worker, movable=True))
        return calls

    def held(self, plan: Plan, handles: Sequence[Handle]) -> list[Held]:
        return list(zip(handles, self.homes(plan), strict=True))

    def with_values(self, plan: Plan, blocks: list[Handle], dtype: DType) -> Spread:
        """New blocks of the same pattern."""
        growth = dtype.itemsize - self.dtype.itemsize
        tallies = [t._replace(nbytes=t.nbytes + t.nnz * growth) for t in self.tallies]
        stored = plan.stage(blocks)
        return replace(self, dtype=dtype, workers=self.homes(plan), blocks=stored, tallies=tallies)

    def rows_at(self, plan: Plan, edges: Edges, workers: Sequence[str]) -> list[list[Handle]]:
        return recut(plan, self.held(plan, self.each(plan, whole_rows)), self.edges, edges, workers)


def recut(
    plan: Plan, pieces: Sequence[Held], present: Edges, edges: Edges, workers: Sequence[str]
) -> list[list[Handle]]:
    """For each worker, the boxes that make up its rows. There is always one."""
    wanted = []
    for rows, worker in zip(ranges(edges), workers, strict=True):
        parts: list[Handle] = []
        for (piece, holder), has in zip(pieces, ranges(present), strict=True):
            start, stop = (min(max(x - has.start, 0), len(has)) for x in (rows.start, rows.stop))
            if start < stop or not (rows or parts):
                if holder == worker:
                    parts.append(plan.inline(_view, piece, start, stop))
                else:
                    parts.append(plan.call(_cut, piece, start, stop, on=holder, movable=True))
        wanted.append(parts)
    return wanted


def _view(rows: Box, start: int, stop: int) -> Box:
    return Box(csr.cut(rows.value, start, stop))


def _cut(backend: Backend, rows: Box, start: int, stop: int) -> Box:
    return _view(rows, start, stop)


def joined(backend: Backend, parts: Sequence[Box], dtype: DType) -> Csr:
    return csr.stacked([csr.on_device(backend, part.value) for part in parts], dtype)


def row_unit(shape: tuple[int, int], blocksize: Blocksize | None) -> int:
    """What the row edges must be multiples of."""
    r, c = blocksize or (1, 1)
    if shape[0] % r or shape[1] % c:
        raise ValueError(f"blocks of shape {blocksize} do not divide a matrix of shape {shape}")
    return math.lcm(r, c) if shape[0] == shape[1] else r


def from_matrix(
    plan: Plan, site: Where, a: Csr, blocksize: Blocksize | None, edges: Edges | None = None
) -> Spread:
    """Of a matrix that the caller holds."""
    census, shape = Census.of(a), (a.height, a.width)
    edges = edges or census.edges(len(plan.workers), row_unit(shape, blocksize))
    workers = plan.workers[: len(edges) - 1]
    _reserve(plan, census, edges, workers)
    here = a if site.backend else csr.on_host(a)
    parts = [
        [plan.send(Box(csr.cut(here, rows.start, rows.stop)), to=worker)]
        for rows, worker in zip(ranges(edges), workers, strict=True)
    ]
    return assemble(plan, site, parts, shape, a.dtype, blocksize, edges, workers)


def from_pieces(
    plan: Plan, site: Where, pieces: Sequence[Held], blocksize: Blocksize | None
) -> Spread:
    """Of runs of rows that calls will give, in order."""
    handles, holders = [piece for piece, _ in pieces], [holder for _, holder in pieces]
    counts = [plan.call(_count, piece, on=holder, movable=True) for piece, holder in pieces]
    stored = plan.stage([*handles, *counts])
    parts = plan.fetch(stored[len(pieces) :])
    for i, part in enumerate(parts):
        if part.width != parts[0].width:
            first, other = ((p.height, p.width) for p in (parts[0], part))
            raise ValueError(f"blocks 0 and {i} differ in width: their shapes are {first}, {other}")
    census = Census.joined(parts, common_dtype(*parts))
    shape, present = (census.height, census.width), (0, *accumulate(p.height for p in parts))
    edges = census.edges(len(plan.workers), row_unit(shape, blocksize), present)
    stay = edges == present and len(set(holders) & set(plan.workers)) == len(holders)
    workers = holders if stay else plan.workers[: len(edges) - 1]
    _reserve(plan, census, edges, workers)
    cuts = recut(plan, list(zip(stored, holders, strict=False)), present, edges, workers)
    return assemble(plan, site, cuts, shape, census.dtype, blocksize, edges, workers)


def _count(backend: Backend, rows: Box) -> Census:
    return Census.of(rows.value)


def _reserve(plan: Plan, census: Census, edges: Edges, workers: Sequence[str]) -> None:
    needs = census.weights(edges) * 2 * (census.dtype.itemsize + 4)
    plan.reserve(dict(zip(workers, map(int, needs), strict=True)))


def assemble(
    plan: Plan,
    site: Where,
    parts: Sequence[list[Handle]],
    shape: tuple[int, int],
    dtype: DType,
    blocksize: Blocksize | None,
    edges: Edges,
    workers: Sequence[str],
) -> Spread:
    """Join each worker's rows, and work out once which entries a product must move."""
    shares = column_edges(shape, edges, blocksize[1] if blocksize else 1)
    places = list(zip(parts, ranges(edges), ranges(shares), workers, strict=True))
    blocks = [
        plan.call(_block, own, dtype, rows, share, blocksize, on=worker, movable=True)
        for own, rows, share, worker in places
    ]
    ghosts = [
        plan.call(_ghosts, block, on=worker, movable=True)
        for block, worker in zip(blocks, workers, strict=True)
    ]
    halos = [plan.call(_halo, ghosts, share, on=w, movable=True) for _, _, share, w in places]
    tallies = [
        plan.call(_tally, block, halo, shares, on=worker, movable=True)
        for block, halo, worker in zip(blocks, halos, workers, strict=True)
    ]
    stored, count = plan.stage([*blocks, *halos, *tallies]), len(blocks)
    kept = stored[:count], stored[count : 2 * count], plan.fetch(stored[2 * count :])
    return Spread(site, shape, dtype, blocksize, edges, shares, workers, *kept)


def _block(
    backend: Backend,
    parts: list[Box],
    dtype: DType,
    rows: range,
    share: range,
    blocksize: Blocksize | None,
) -> Block:
    return Block.of(joined(backend, parts, dtype), rows, share, blocksize)


def _ghosts(backend: Backend, block: Block) -> Box:
    return Box(block.ghosts)


def _halo(backend: Backend, ghosts: list[Box], share: range) -> Halo:
    return Halo.of([box.value for box in ghosts], share)


def _tally(backend: Backend, block: Block, halo: Halo, shares: Edges) -> Tally:
    before: Array = np.searchsorted(to_host(block.ghosts), shares)
    return Tally(block.matrix.data.size, sizeof(block) + sizeof(halo), np.diff(before).tolist())
