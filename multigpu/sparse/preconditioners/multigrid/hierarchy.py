"""A rank's levels, and the V-cycle through them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr, Step
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.payload import DevicePayload
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.operators.rank import Precondition, Rank
from multigpu.sparse.preconditioners.multigrid.aggregation import Aggregates
from multigpu.sparse.preconditioners.multigrid.shared import Shared
from multigpu.sparse.preconditioners.multigrid.smoothing import Smoother


@dataclass
class Level(DevicePayload):
    a: Shared
    inverse: Array
    """That of the diagonal, and 0 in an empty row."""
    radius: float
    aggregates: Aggregates | None = None
    prolongator: Shared | None = None
    restrictor: Csr | None = None
    solver: Array = None
    """On the last level, if that is small, a dense generalized inverse."""

    def arrays(self) -> Iterable[Array]:
        yield from (*self.a.arrays(), self.inverse)
        if self.aggregates and self.prolongator and self.restrictor:
            yield from (self.aggregates.numbers, *self.prolongator.arrays(), *self.restrictor[:3])
        if self.solver is not None:
            yield self.solver


@dataclass
class Hierarchy(DevicePayload):
    """Small levels lie on the first rank alone, so the others have fewer."""

    levels: list[Level]
    is_positive: bool
    """Whether this rank's diagonal is."""

    def arrays(self) -> Iterable[Array]:
        return [x for level in self.levels for x in level.arrays()]

    def may_be_definite(self) -> bool:
        return self.is_positive

    def prepare(self, rank: Rank) -> Precondition:
        cycle = _Cycle(rank, self.levels)

        def precondition(r: Array, out: Array) -> None:
            out[...] = cycle.solve(r)

        return precondition


def coarser(rank: Rank, edges: Edges) -> Rank | None:
    """Return this rank on a level with these edges, unless that is gathered on another."""
    if edges[1] < edges[-1]:
        return replace(rank, edges=edges, shares=edges)
    if rank.communicator.rank:
        return None
    alone = Communicator(progress=rank.communicator.progress)
    return replace(rank, communicator=alone, edges=edges[:2], shares=edges[:2])


class _Cycle:
    """It is Hermitian, and positive definite if A is, as conjugate gradients need."""

    def __init__(self, rank: Rank, levels: list[Level]) -> None:
        level, product, self._rank = levels[0], rank.backend.sparse.product, rank
        self._level, self._next = level, None
        ghosts = level.a.ghosts(rank)
        self._smoother = Smoother(rank, level.a.matrix, ghosts, level.inverse, level.radius)
        if level.prolongator and level.restrictor:
            self._ghosts = level.prolongator.ghosts(rank)
            self._prolong = product(level.prolongator.matrix.astype(rank.dtype))
            self._restrict = product(level.restrictor.astype(rank.dtype))
            if below := coarser(rank, level.prolongator.shares):
                self._next = _Cycle(below, levels[1:])

    def solve(self, b: Array) -> Array:
        backend, smoother, own = self._rank.backend, self._smoother, self._smoother.ghosts.own
        if self._level.solver is not None:
            out, solver = backend.xp.empty_like(b), self._level.solver.astype(b.dtype, copy=False)
            backend.gemm(1, b.reshape(len(b), -1).T, solver.T, 0, out.reshape(len(b), -1).T)
            return out
        x = smoother.smoothed(b)
        if self._level.prolongator:
            smoother.advance(x, Step(-1, r=b), r := backend.xp.empty_like(b))
            coarse = backend.xp.empty((self._ghosts.extent, *b.shape[1:]), b.dtype)
            self._restrict.advance(r, Step(), coarse)
            coarse = self._ghosts.summed(coarse)
            correction = self._next.solve(coarse) if self._next else coarse
            self._prolong.advance(self._ghosts.extended(correction), Step(older=1), x[own])
        return smoother.smoothed(b, x)[own]
