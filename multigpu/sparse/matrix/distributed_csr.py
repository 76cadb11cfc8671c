"""A sparse matrix as row blocks on the workers.

Every task that makes a block is pure, so Dask can recompute a lost block while its input exists.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from multigpu.backend.protocol import Backend, DType
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.block import Box, whole_rows
from multigpu.sparse.matrix.csr import Blocksize
from multigpu.sparse.matrix.partition import Edges, ranges

Held = tuple[Handle, str]
"""A `Box` of whole rows, and its worker."""


class Tally(NamedTuple):
    """What the client knows of a block, so that it can plan without fetching it."""

    nnz: int
    nbytes: int
    ghosts: list[int]
    """How many of the block's ghost columns each rank owns."""


@dataclass(frozen=True, eq=False)
class DistributedCsr:
    executor: Executor
    shape: tuple[int, int]
    dtype: DType
    blocksize: Blocksize | None
    edges: Edges
    shares: Edges
    """The edges at which a vector that the matrix multiplies is shared among the ranks."""
    workers: Sequence[str]
    blocks: Sequence[Handle]
    halos: Sequence[Handle]
    tallies: Sequence[Tally]

    @property
    def nnz(self) -> int:
        return sum(tally.nnz for tally in self.tallies)

    def homes(self, plan: Plan) -> list[str]:
        """Return each block's worker. A block whose worker is gone gets a spare one, if any."""
        spare = [w for w in plan.workers if w not in self.workers]
        homes: list[str] = []
        for rank, worker in enumerate(self.workers):
            if worker not in plan.workers or worker in homes:
                worker = spare.pop(0) if spare else plan.workers[rank % len(plan.workers)]
            homes.append(worker)
        return homes

    def reserve(self, plan: Plan, row_bytes: int) -> None:
        needs = Counter[str]()
        for worker, rows in zip(self.homes(plan), ranges(self.edges), strict=True):
            needs[worker] += len(rows) * row_bytes
        plan.reserve(needs)

    def each(self, plan: Plan, function: Callable[..., Any], *args: object) -> list[Handle]:
        """Call ``function(backend, block, *args)`` on each block. Lists give one item to each."""
        calls = []
        for rank, (block, worker) in enumerate(zip(self.blocks, self.homes(plan), strict=True)):
            own = (x[rank] if isinstance(x, list) else x for x in args)
            calls.append(plan.call(function, block, *own, on=worker, movable=True))
        return calls

    def held(self, plan: Plan, handles: Sequence[Handle]) -> list[Held]:
        return list(zip(handles, self.homes(plan), strict=True))

    def with_values(self, plan: Plan, blocks: list[Handle], dtype: DType) -> DistributedCsr:
        """Return a matrix made of `blocks`, which must have this matrix's pattern."""
        growth = dtype.itemsize - self.dtype.itemsize
        tallies = [t._replace(nbytes=t.nbytes + t.nnz * growth) for t in self.tallies]
        stored = plan.stage(blocks)
        return replace(self, dtype=dtype, workers=self.homes(plan), blocks=stored, tallies=tallies)

    def rows_at(self, plan: Plan, edges: Edges, workers: Sequence[str]) -> list[list[Handle]]:
        return recut(plan, self.held(plan, self.each(plan, whole_rows)), self.edges, edges, workers)


def recut(
    plan: Plan, pieces: Sequence[Held], present: Edges, edges: Edges, workers: Sequence[str]
) -> list[list[Handle]]:
    """Cut rows from the `present` edges to `edges`. Each worker gets at least one box of them."""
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


@named("cut")
def _cut(backend: Backend, rows: Box, start: int, stop: int) -> Box:
    return _view(rows, start, stop)


def joined(backend: Backend, parts: Sequence[Box], dtype: DType) -> Csr:
    return csr.stacked([csr.on_device(backend, part.value) for part in parts], dtype)
