"""A rank's rows of a sparse matrix as an operator on blocks of vectors."""

from __future__ import annotations

from functools import cached_property
from typing import cast

import numpy as np

from multigpu.backend.counting import Counting
from multigpu.backend.entries import scales_for
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.sparse_protocol import Csr, Product
from multigpu.dense.subspace.operators import Operator, Recurrence, Side, Tuning
from multigpu.runtime.comm.communicator import Communicator
from multigpu.sparse.krylov.looping import Part, ghosts_of
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.partition import Edges

TUNING = Tuning(4, 8.0)
_RESOLVED = 100
"""Single precision resolves a spectrum that is at most so many of its radii from zero."""


class CsrOperator(Operator):
    tuning = TUNING

    def __init__(
        self,
        counter: Counting,
        communicator: Communicator,
        part: Part,
        sides: tuple[Edges, Edges],
        dtype: DType,
        name: str,
    ) -> None:
        """`sides` has the edges at which the ranks share the rows, and the columns."""
        self.backend, self.dtype, self._counter = cast(Backend, counter), dtype, counter
        rank, block = communicator.rank, part[0]
        self.rows, self.columns = (Side(at[-1], at[rank + 1] - at[rank]) for at in sides)
        self._ghosts = ghosts_of(self.backend, communicator, part, self.columns.height)
        block.check_finite(name)
        a = csr.unblocked(block.matrix).astype(dtype)
        parts = a.data.view(np.finfo(dtype).dtype)
        largest = max(-float(parts.min()), float(parts.max())) if parts.size else 0.0
        (largest,) = communicator.allreduce(np.array([largest]), largest=True)
        self.scale = float(scales_for(largest, dtype))
        self._matrix = a if self.scale == 1 else a._replace(data=a.data * self.scale)
        self._products: dict[DType, Product] = {}

    def _product(self, dtype: DType) -> Product:
        if dtype not in self._products:
            self._products[dtype] = self.backend.sparse.product(self._matrix.astype(dtype))
        return self._products[dtype]

    @cached_property
    def _adjoint(self) -> Product:
        a: Csr = self.backend.sparse.transpose(self._matrix)
        return self.backend.sparse.product(a._replace(data=a.data.conj()))

    def _count(self, x: Array) -> None:
        self._counter.add_flops(x, 2 * len(self._matrix.data) * x.shape[1])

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
            product.advance(y, own, step, older[own])
            self._count(r)
            older, y = y, older
        return y[own, :count]

    def diagonal(self) -> Array:
        """Return this rank's part of a square matrix's diagonal."""
        a = self._matrix
        return csr.diagonal(a._replace(indices=a.indices - self._ghosts.own.start))
