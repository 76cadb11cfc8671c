"""Incomplete factors in an order by colour, whose substitutions take one product for each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.sparse_protocol import Csr, Product, Step
from multigpu.runtime.data.payload import DevicePayload
from multigpu.sparse.matrix import csr


@dataclass
class Order(DevicePayload):
    """New row i is old row `rows[i]`, and old row i new row `places[i]`. Colours end at `edges`."""

    rows: Array
    places: Array
    edges: list[int]

    @classmethod
    def by_colour(cls, backend: Backend, a: Csr) -> Order:
        """Rows of one colour have no entry that joins them."""
        xp, ones = backend.xp, a._replace(data=backend.xp.ones(len(a.data), np.float32))
        both = backend.sparse.add(ones, backend.sparse.transpose(ones))
        earlier, colours = (
            csr.select(both, both.indices < csr.rows_of(both)),
            xp.zeros(a.height, "i4"),
        )
        backend.sparse.label_rows(earlier, colours, 0, lower=True, colour=True)
        rows = xp.argsort(colours, kind="stable").astype(np.int32)
        places = xp.empty_like(rows)
        places[rows] = xp.arange(a.height, dtype=np.int32)
        count = int(colours.max()) + 1 if a.height else 0
        return cls(rows, places, csr.count_below(colours[rows], *range(count + 1)))

    def arrays(self) -> Iterable[Array]:
        return self.rows, self.places

    def permuted(self, backend: Backend, a: Csr) -> Csr:
        """Each transposition leaves the columns sorted."""
        for _ in range(2):
            a = backend.sparse.transpose(csr.take(a, self.rows))
        return a


@dataclass
class Coloured(DevicePayload):
    """(I + lower) (diag(1 / inverse) + upper), in the order of the colours."""

    order: Order
    lower: Csr
    upper: Csr
    inverse: Array
    _sweeps: dict[DType, list[tuple[slice, Product, Array]]] = field(default_factory=dict)

    @classmethod
    def of(cls, order: Order, factors: Csr) -> Coloured:
        """`factors` is L - I + U."""
        rows = csr.rows_of(factors)
        lower, upper = (
            csr.select(factors, keep) for keep in (factors.indices < rows, factors.indices > rows)
        )
        return cls(order, lower, upper, 1 / csr.diagonal(factors))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sweeps": {}}

    def arrays(self) -> Iterable[Array]:
        return *self.order.arrays(), *self.lower[:3], *self.upper[:3], self.inverse

    def _sweeps_in(self, backend: Backend, dtype: DType) -> list[tuple[slice, Product, Array]]:
        """The first colour needs no step forwards, and the last has both its steps in one."""
        colours = [slice(*ends) for ends in pairwise(self.order.edges)]
        inverse, last = self.inverse.astype(dtype, copy=False), colours[-1]
        forwards = [
            (rows, self.lower, inverse[rows] if rows is last else None)
            for rows in colours[1:] or colours
        ]
        backwards = [(rows, self.upper, inverse[rows]) for rows in colours[-2::-1]]
        return [
            (rows, backend.sparse.product(csr.cut(a, rows.start, rows.stop).astype(dtype)), scales)
            for rows, a, scales in forwards + backwards
        ]

    def solve(self, backend: Backend, r: Array, out: Array) -> None:
        if not r.size:
            return
        if r.dtype not in self._sweeps:
            self._sweeps[r.dtype] = self._sweeps_in(backend, r.dtype)
        x = r.take(self.order.rows, axis=0)
        for rows, product, scales in self._sweeps[r.dtype]:
            own = x[rows]
            product.advance(x, Step(-1, r=own, rows=scales), own)
        backend.xp.take(x, self.order.places, axis=0, out=out)
