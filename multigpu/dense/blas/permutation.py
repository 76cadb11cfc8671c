"""Reordering the rows of a distributed matrix, by one packed exchange within each grid column."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.matrix.distributed import DistributedMatrix

_BUFFER_BYTES = 2**29


class RowMoves:
    """Plans how each row in `sources` becomes the row at the same place in `targets`.

    The columns that it is then given start in row `top`.
    """

    def __init__(self, a: DistributedMatrix, sources: Array, targets: Array, top: int = 0) -> None:
        sources, targets = moves = np.stack([sources, targets])[:, sources != targets]
        self._backend, self._column = a.backend, a.communicator.column
        self._widest = max(1, _BUFFER_BYTES // (a.dtype.itemsize * max(1, len(sources))))
        if self._column.size == 1:
            self._leaving, self._arriving = a.backend.asarray(np.ascontiguousarray(moves - top))
            return
        (senders, receivers), places = a.rows.locate(moves)
        sources, targets = places - a.rows.local(top, a.p)
        self._leaving, self._to = self._grouped(sources, receivers, senders == a.p)
        self._arriving, self._from = self._grouped(targets, senders, receivers == a.p)

    def _grouped(self, rows: Array, peers: Array, own: Array) -> tuple[Array, list[slice]]:
        """Return this rank's rows on the device, sorted by peer, and each peer's share of them."""
        rows, peers = rows[own], peers[own]
        ends = np.bincount(peers, minlength=self._column.size).cumsum().tolist()
        shares = [slice(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
        return self._backend.asarray(rows[np.argsort(peers, kind="stable")]), shares

    def __call__(self, x: Array) -> None:
        """Reorder some local columns, which the grid column's other ranks pass too."""
        backend, column = self._backend, self._column
        for left in range(0, x.shape[1] if len(self._leaving) else 0, self._widest):
            part = x[:, left : left + self._widest]
            leaving = arriving = backend.xp.empty((len(self._leaving), part.shape[1]), x.dtype)
            backend.take_rows(part, self._leaving, out=leaving)
            if column.size > 1:
                arriving = backend.xp.empty_like(leaving)
                sends = {p: leaving[share] for p, share in enumerate(self._to)}
                receives = {p: arriving[share] for p, share in enumerate(self._from)}
                receives.pop(column.rank)[...] = sends.pop(column.rank)
                column.exchange(sends, receives)
            backend.put_rows(arriving, self._arriving, out=part)


def permute_rows(a: DistributedMatrix, order: Array) -> None:
    """Overwrite `a` with ``a[order]``."""
    moves = RowMoves(a, order, np.arange(len(order)))
    for slab in a.slabs:
        moves(a.array(slab, write=True))
