"""Sparse matrices that the ranks make and multiply within one run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.runtime.data.payload import DevicePayload
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.algebra import local_product
from multigpu.sparse.matrix.block import Block, Halo
from multigpu.sparse.matrix.partition import Edges, ranges
from multigpu.sparse.operators.csr_operator import ghosts_of
from multigpu.sparse.operators.rank import Rank


@dataclass
class Shared(DevicePayload):
    """A rank's rows as CSR, and how the vectors that they multiply are exchanged."""

    block: Block
    halo: Halo
    counts: list[int]
    """How many of its ghosts each rank owns."""
    shares: Edges

    @classmethod
    def of(cls, rank: Rank, rows: Csr, shares: Edges) -> Shared:
        """The `rows` have the column indices of the whole matrix. All ranks call this together."""
        communicator, share = rank.communicator, ranges(shares)[rank.communicator.rank]
        block, xp = Block.of(rows, rank.rows, share, None), rank.backend.xp
        edges = csr.count_below(block.ghosts, *shares) if len(block.ghosts) else [0] * len(shares)
        wanted = {p: block.ghosts[at.start : at.stop] for p, at in enumerate(ranges(tuple(edges)))}
        counts, me = np.diff(edges).tolist(), communicator.rank
        everyones = communicator.allgather_objects(counts)
        asked = {p: xp.empty(each[me], np.int64) for p, each in enumerate(everyones) if p != me}
        own = wanted.pop(me)
        communicator.exchange(wanted, asked)
        sends = {p: x - share.start for p, x in {**asked, me: own}.items() if len(x)}
        return cls(block, Halo(sends), counts, shares)

    @property
    def matrix(self) -> Csr:
        return self.block.matrix

    def arrays(self) -> Iterable[Array]:
        return *self.block.arrays(), *self.halo.arrays()

    def ghosts(self, rank: Rank) -> Ghosts:
        share = len(ranges(self.shares)[rank.communicator.rank])
        return ghosts_of(rank.backend, rank.communicator, self.block, self.halo, self.counts, share)

    def adjoint(self, rank: Rank) -> Csr:
        """Return that of this rank's rows. Products with it must be summed over the ranks."""
        return csr.adjoint(rank.backend, self.matrix)

    def needed(self, rank: Rank, b: Csr) -> Csr:
        """Return a row of another matrix for each of the columns, given this rank's rows of it."""
        ghosts, me = self.ghosts(rank), rank.communicator.rank
        pieces = {p: b if isinstance(x, slice) else csr.take(b, x) for p, x in ghosts.sends.items()}
        arrived = _exchanged(rank, pieces, b)
        return (
            b
            if ghosts.places == {me: slice(0, b.height)}
            else csr.stacked([csr.cut(b, 0, 0), *arrived.values()], b.dtype)
        )

    def summed(self, rank: Rank, c: Csr) -> Csr:
        """Add up a row for each of the columns over the ranks, and return this rank's share."""
        ghosts, xp = self.ghosts(rank), rank.backend.xp
        pieces = {p: csr.cut(c, at.start, at.stop) for p, at in ghosts.places.items()}
        terms = []
        for peer, piece in _exchanged(rank, pieces, c).items():
            lengths = xp.zeros(ghosts.height, np.int32)
            lengths[ghosts.sends[peer]] = xp.diff(piece.indptr)
            terms.append(piece._replace(indptr=csr.offsets(xp, lengths, np.int32)))
        if not terms:
            return csr.cut(c, 0, 0)._replace(indptr=xp.zeros(ghosts.height + 1, np.int32))
        terms, widened = csr.narrowed(*terms) if len(terms) > 1 else (terms, lambda x: x)
        return widened(reduce(rank.backend.sparse.add, terms))

    def galerkin(self, rank: Rank, adjoint: Csr, image: Csr) -> Csr:
        """Return this rank's rows of P^H (A P), where this matrix is P."""
        return self.summed(rank, local_product(rank.backend, adjoint, image))


def _exchanged(rank: Rank, pieces: Mapping[int, Csr], like: Csr) -> dict[int, Csr]:
    """Send each rank its piece, and return those that come, in the order of their senders."""
    communicator, xp, me = rank.communicator, rank.backend.xp, rank.communicator.rank
    dtypes = np.int32, csr.index_type(like.width), like.dtype
    sizes = communicator.allgather_objects({p: [len(x) for x in a[:3]] for p, a in pieces.items()})
    arrived = {
        peer: [xp.empty(n, dtype) for n, dtype in zip(own[me], dtypes, strict=True)]
        for peer, own in enumerate(sizes)
        if me in own and peer != me
    }
    for i, dtype in enumerate(dtypes):
        sends = {p: a[:3][i].astype(dtype, copy=False) for p, a in pieces.items() if p != me}
        communicator.exchange(sends, {peer: arrays[i] for peer, arrays in arrived.items()})
    found = {peer: Csr(x[0], x[1], x[2], like.width) for peer, x in arrived.items()}
    return dict(sorted((found | ({me: pieces[me]} if me in pieces else {})).items()))
