"""A rank's rows of a sparse matrix as an operator on blocks of vectors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from multigpu.backend.entries import scales_for
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.sparse_protocol import Product
from multigpu.dense.subspace.operators import Operator, Recurrence, Tuning
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.runtime.data.regions import spans
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.block import Block, Halo
from multigpu.sparse.matrix.distributed_csr import Tally
from multigpu.sparse.operators.rank import Rank

TUNING = Tuning(4, 8.0)
_RESOLVED = 100
"""Single precision resolves a spectrum that is at most so many of its radii from zero."""


@dataclass
class CsrPart:
    block: Block
    halo: Halo
    tally: Tally

    def ghosts(self, rank: Rank) -> Ghosts:
        return ghosts_of(
            rank.backend,
            rank.communicator,
            self.block,
            self.halo,
            self.tally.ghosts,
            len(rank.share),
        )

    def open(self, rank: Rank, name: str) -> Operator:
        return CsrOperator(rank, self, name)


def ghosts_of(
    backend: Backend,
    communicator: Communicator,
    block: Block,
    halo: Halo,
    counts: list[int],
    share: int,
) -> Ghosts:
    """`counts` has the ghosts that each rank owns, and `share` this rank's entries of a vector."""
    rank = communicator.rank
    each = spans(n + len(block.own) * (peer == rank) for peer, n in enumerate(counts))
    places = {peer: place for peer, place in enumerate(each) if place.start < place.stop}
    sends = {**halo.sends, **({rank: slice(0, len(block.own))} if block.own else {})}
    return Ghosts(backend, communicator, sends, places, share)


class CsrOperator(Operator):
    tuning = TUNING

    def __init__(self, rank: Rank, part: CsrPart, name: str) -> None:
        self.backend, self.dtype, (self.rows, self.columns) = rank.backend, rank.dtype, rank.sides
        self._rank, self._ghosts, block, dtype = rank, part.ghosts(rank), part.block, rank.dtype
        block.check_finite(name)
        a = csr.unblocked(block.matrix).astype(dtype)
        parts = a.data.view(np.finfo(dtype).dtype)
        largest = max(-float(parts.min()), float(parts.max())) if parts.size else 0.0
        (largest,) = rank.communicator.allreduce(np.array([largest]), largest=True)
        self.scale = float(scales_for(largest, dtype))
        self._matrix = a if self.scale == 1 else a._replace(data=a.data * self.scale)
        self._products: dict[DType, Product] = {}

    def _product(self, dtype: DType) -> Product:
        if dtype not in self._products:
            self._products[dtype] = self.backend.sparse.product(self._matrix.astype(dtype))
        return self._products[dtype]

    @cached_property
    def _adjoint(self) -> Product:
        return self.backend.sparse.product(csr.adjoint(self.backend, self._matrix))

    def _count(self, x: Array) -> None:
        self._rank.count(2 * len(self._matrix.data) * x.shape[1])

    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        xp = self.backend.xp
        self._count(x := xp.ascontiguousarray(x))
        if adjoint:
            self._adjoint(x, out := xp.empty((self._matrix.width, x.shape[1]), self.dtype))
            return self._ghosts.summed(out)
        out = xp.empty((self.rows.height, x.shape[1]), self.dtype)
        self._product(self.dtype)(self._ghosts.extended(x), out)
        return out

    def filter_dtype(self, centre: float, radius: float) -> DType:
        single = np.dtype("F" if self.dtype.kind == "c" else "f")
        return single if abs(centre) <= _RESOLVED * radius else self.dtype

    def filtered(self, r: Array, recurrence: Recurrence) -> Array:
        """Each step is one pass, on vectors that have room for their ghosts."""
        xp, dtype = self.backend.xp, self.filter_dtype(recurrence.centre, recurrence.radius)
        product, own, count = self._product(dtype), self._ghosts.own, r.shape[1]
        padded = xp.zeros((len(r), count + -count % self.tuning.grain), dtype)
        padded[:, :count] = r
        older, y = xp.zeros((2, self._matrix.width, padded.shape[1]), dtype)
        y[own] = padded
        for step in recurrence.steps(self.backend, padded):
            self._ghosts.fill(y[own], y)
            product.advance(y, step, older[own], y[own])
            self._count(r)
            older, y = y, older
        return y[own, :count]

    def diagonal(self) -> Array:
        return csr.diagonal(self._matrix, self._ghosts.own.start)
