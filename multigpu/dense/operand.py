"""A matrix as a factor of a product: transposed or conjugated, and read where it lies."""

from __future__ import annotations

import math
from typing import NamedTuple

from multigpu.backend.protocol import Array, Backend, DType, Trans
from multigpu.dense.columns import conjugated, copied
from multigpu.runtime.data.regions import (
    Pieces,
    Region,
    assemble,
    bring,
    holders_of,
    shape_of,
    spans,
)
from multigpu.runtime.execution.plan import Chunks, Handle, Plan, Source


def _suits_blas(a: Array) -> bool:
    (rows, columns), (down, across) = a.shape, a.strides
    return (rows == 1 or down == a.itemsize) and (
        columns == 1 or (across >= rows * a.itemsize and not across % a.itemsize)
    )


def multiply(backend: Backend, a: Array, b: Array, *, out: Array, add: bool = False) -> None:
    """out = a @ b, or += with `add`, for matrices from `View.matrix` and their slices."""
    (a, trans_a), (b, trans_b) = (_oriented(x) for x in (a, b))
    backend.multiply(a, b, out=out, trans_a=trans_a, trans_b=trans_b, add=add)


def _oriented(a: Array) -> tuple[Array, Trans]:
    return (a, "N") if _suits_blas(a) else (a.T, "T")


class View(NamedTuple):
    """How the operand follows from the array that is stored."""

    flipped: bool
    conjugate: bool
    dtype: DType

    def within(self, region: Region) -> Region:
        """From the operand's region to the array's, or back."""
        return region[::-1] if self.flipped else region

    def matrix(self, backend: Backend, region: Region, payloads: list[Pieces]) -> Array:
        """A region of the operand, in either order. It is copied only if it must be."""
        a = assemble(backend, payloads, shape_of(self.within(region)), self.dtype, share=True)
        a = a.T if self.flipped else a
        if self.conjugate and self.dtype.kind == "c":
            return conjugated(backend, a)
        return a if _suits_blas(a) or _suits_blas(a.T) else copied(backend, a)


class Operand(NamedTuple):
    source: Source
    view: View

    @classmethod
    def of(cls, plan: Plan, array: Array, trans: Trans, dtype: DType) -> Operand:
        return cls(plan.source(array), View(trans != "N", trans == "C", dtype))

    @property
    def T(self) -> Operand:
        return Operand(self.source, self.view._replace(flipped=not self.view.flipped))

    @property
    def chunks(self) -> Chunks:
        return self.source.chunks[:: -1 if self.view.flipped else 1]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.chunks[0]), sum(self.chunks[1])

    def moved(self, *, cut: int) -> int:
        """The entries that may have to move for it to be cut along that axis alone."""
        return math.prod(self.shape) * (len(self.chunks[1 - cut]) > 1)

    def bring(self, plan: Plan, region: Region, worker: str) -> list[Handle]:
        return bring(plan, self.source, self.view.within(region), to=worker)

    def nearest(self, plan: Plan, region: Region, *, turn: int) -> str:
        """A worker that holds some of the region, if any does."""
        holders = holders_of(self.source, self.view.within(region))
        near = [worker for worker in holders if worker in plan.workers] or plan.workers
        return near[turn % len(near)]

    def strips(self, plan: Plan) -> list[tuple[slice, str]]:
        """If it lies on the workers in several block columns: each one's span and worker."""
        if len(self.chunks[0]) > 1 or len(self.chunks[1]) == 1:
            return []
        each = enumerate(spans(filter(None, self.chunks[1])))
        return [(span, self.nearest(plan, (slice(0, 1), span), turn=i)) for i, span in each]
