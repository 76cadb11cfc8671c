"""What one worker holds of a sparse matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import backend_of, to_host
from multigpu.backend.sparse_protocol import Csr
from multigpu.errors import not_finite
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import csr


@dataclass
class Box(DevicePayload):
    """An array or a `Csr` on its way to another task."""

    value: Any

    def arrays(self) -> Iterable[Array]:
        return self.value[:3] if isinstance(self.value, Csr) else [self.value]


@dataclass
class Block(DevicePayload):
    """Some rows, over only the columns that they need, in order.

    Those are `own`, which is this worker's share of a vector or none of it, and the `ghosts`.
    """

    matrix: Csr
    rows: range
    own: range
    ghosts: Array
    below: int
    """How many ghosts come before `own`."""
    width: int

    @classmethod
    def of(cls, a: Csr, rows: range, share: range, blocksize: csr.Blocksize | None) -> Block:
        xp, c = backend_of(a.data).xp, blocksize[1] if blocksize else 1
        own = share if len(share) <= max(len(a.data), len(rows)) else share[:0]
        outside = (a.indices < own.start) | (a.indices >= own.stop)
        foreign = a.indices[outside].astype(np.int64)
        ghosts = (xp.unique(foreign // c)[:, None] * c + xp.arange(c)).ravel()
        csr.check_size(len(own) + len(ghosts))
        below = int((ghosts < own.start).sum())
        local = (a.indices - (own.start - below)).astype(np.int32, copy=False)
        local[outside] = xp.searchsorted(ghosts, foreign) + (foreign >= own.stop) * len(own)
        matrix = csr.blocked(Csr(a.indptr, local, a.data, len(own) + len(ghosts)), blocksize)
        return cls(matrix, rows, own, ghosts, below, a.width)

    def arrays(self) -> Iterable[Array]:
        return *self.matrix[:3], self.ghosts

    def columns(self) -> Array:
        """Where each column of `matrix` is in the whole."""
        xp = backend_of(self.ghosts).xp
        own = xp.arange(self.own.start, self.own.stop)
        parts = self.ghosts[: self.below], own, self.ghosts[self.below :]
        return xp.concatenate(parts).astype(csr.index_type(self.width))

    def whole_rows(self) -> Csr:
        """As CSR, over all columns."""
        a = csr.unblocked(self.matrix)
        if a.width == self.width:
            return a
        return Csr(a.indptr, self.columns()[a.indices], a.data, self.width)

    def split(self) -> tuple[Csr, Csr]:
        """As CSR: the entries in its own columns, counted from the first, and those outside."""
        a = csr.unblocked(self.matrix)
        inside = (a.indices >= self.below) & (a.indices < self.below + len(self.own))
        mine = csr.select(a, inside)
        mine = mine._replace(indices=mine.indices - self.below, width=len(self.own))
        return mine, csr.select(a, ~inside)

    def lower_triangle(self) -> Block:
        """Of a square matrix."""
        a = csr.unblocked(self.matrix)
        return replace(self, matrix=csr.select(a, a.indices <= csr.rows_of(a) + self.below))

    def check_finite(self, name: str) -> None:
        if not np.isfinite(self.matrix.data).all():
            a = self.whole_rows()
            at = csr.first(~np.isfinite(a.data))
            row = self.rows[int(csr.rows_of(a)[at])]
            raise not_finite(name, a.data[at].item(), row, int(a.indices[at]))


@dataclass
class Halo(DevicePayload):
    """For each rank that needs some of a worker's share of a vector, which entries."""

    sends: dict[int, Array]

    @classmethod
    def of(cls, ghosts: Sequence[Array], share: range) -> Halo:
        wanted = (x[(x >= share.start) & (x < share.stop)] - share.start for x in ghosts)
        return cls({rank: x for rank, x in enumerate(wanted) if len(x)})

    def arrays(self) -> Iterable[Array]:
        return self.sends.values()


def check_finite(name: str, x: Array, first_row: int) -> None:
    """Of some rows of a vector or a matrix."""
    if (at := csr.first(~np.isfinite(x))) is not None:
        row, column = divmod(at, x.size // len(x))
        raise not_finite(name, to_host(x[row : row + 1]).flat[column], first_row + row, column)


@named("whole_rows")
def whole_rows(backend: Backend, block: Block) -> Box:
    return Box(block.whole_rows())
