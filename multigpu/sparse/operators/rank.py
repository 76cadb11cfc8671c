"""One rank of a solver's run, and the parts of operands that it is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

from multigpu.backend.counting import Counting
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.dense.subspace.operators import Operator, Side
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.monitoring.telemetry import Curve
from multigpu.sparse.matrix.partition import Edges

Precondition = Callable[[Array, Array], None]
"""Given r and out, it sets out = M^-1 r. Both are C-contiguous vectors or blocks of them."""


@dataclass
class Rank:
    """The ranks share the rows of A at `edges`, and a vector that it multiplies at `shares`."""

    counter: Counting
    communicator: Communicator
    edges: Edges
    shares: Edges
    dtype: DType
    _reported: float = 0

    @property
    def backend(self) -> Backend:
        return cast(Backend, self.counter)

    @property
    def rows(self) -> range:
        return range(*self.edges[self.communicator.rank : self.communicator.rank + 2])

    @property
    def share(self) -> range:
        return range(*self.shares[self.communicator.rank : self.communicator.rank + 2])

    @property
    def sides(self) -> tuple[Side, Side]:
        return Side(self.edges[-1], len(self.rows)), Side(self.shares[-1], len(self.share))

    def largest(self, x: Array) -> Array:
        """Return on the host each column's largest modulus on any rank. NaN counts as infinity."""
        sizes = self.backend.sizes(x if x.ndim == 2 else x[:, None])[2].copy()
        return self.communicator.allreduce(sizes, largest=True)

    def count(self, real_flops: float) -> None:
        self.counter.add_flops(self, real_flops)

    def report(self, curve: Curve | None = None) -> None:
        """Show the flops since the last report, and stop if the run must."""
        flops, self._reported = self.counter.flops - self._reported, self.counter.flops
        self.communicator.progress.report(flops, None if self.communicator.rank else curve)


class Part(Protocol):
    """What a rank gets of a matrix or a function."""

    def open(self, rank: Rank, name: str) -> Operator:
        """`name` is what the caller knows it as. All ranks call this together."""


class Inverse(Protocol):
    """What a rank gets of a preconditioner."""

    def prepare(self, rank: Rank) -> Precondition: ...

    def may_be_definite(self) -> bool:
        """False if it is known not to be positive definite."""
