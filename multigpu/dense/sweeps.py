"""One pass through a factor's stored columns, and what each column does to the right-hand sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from multigpu.backend.protocol import Backend, DType, Trans
from multigpu.dense.columns import Column
from multigpu.runtime.layout import Layout
from multigpu.runtime.monitoring.telemetry import Work, flops_in


@dataclass(frozen=True)
class Sweep:
    """x = op(T)^-1 x, for a triangle T of the stored columns; `swapped` adds their row swaps."""

    lower: bool
    trans: Trans = "N"
    unit: bool = False
    swapped: bool = False
    flops_per_entry: ClassVar[int] = 2

    def order(self, count: int) -> range:
        return range(count) if self.lower == (self.trans == "N") else range(count - 1, -1, -1)

    def rows(self, span: slice) -> tuple[int, int | None]:
        """Those that it reads of the column with this span."""
        return (span.start, None) if self.lower else (0, span.stop)

    def work(self, layout: Layout, k: int, sides: int, dtype: DType) -> Work:
        span, width = layout.span(k), layout.widths[k]
        rest = layout.shape[0] - span.stop if self.lower else span.start
        entries = width * (2 * rest + width) // 2
        flops = flops_in(dtype, self.flops_per_entry * entries * sides)
        return Work(k, flops, entries * dtype.itemsize)

    def __call__(self, backend: Backend, column: Column, x: Column) -> None:
        self.apply(backend, column.converted(backend, x.data.dtype), x)

    def apply(self, backend: Backend, column: Column, x: Column) -> None:
        x_k = x.rows(column.start, column.stop)
        rest, x_rest = (
            (column.below, x.rows(column.stop))
            if self.lower
            else (column.above, x.rows(0, column.start))
        )
        if self.trans == "N":
            if self.swapped:
                backend.swap_rows(x.rows(column.start), column.swaps)
            # x[k] = T[k, k]^-1 x[k];  x[rest] -= T[rest, k] x[k]
            backend.trsm(column.diagonal, x_k, lower=self.lower, unit=self.unit)
            backend.gemm(rest, x_k, out=x_rest)
        else:
            # x[k] = op(T[k, k])^-1 (x[k] - op(T[rest, k]) x[rest])
            backend.gemm(rest, x_rest, trans_a=self.trans, out=x_k)
            backend.trsm(column.diagonal, x_k, lower=self.lower, trans=self.trans, unit=self.unit)
            if self.swapped:
                backend.swap_rows(x.rows(column.start), column.swaps, undo=True)


def adjoint(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """The sweeps that solve with the conjugate transpose, or for "T" with the matrix itself."""
    return [replace(sweep, trans="C" if sweep.trans == "N" else "N") for sweep in reversed(sweeps)]


CHOLESKY_SWEEPS = Sweep(lower=True), Sweep(lower=True, trans="C")


def lu_sweeps(trans: Trans = "N") -> tuple[Sweep, Sweep]:
    lower, upper = Sweep(True, trans, unit=True, swapped=True), Sweep(False, trans)
    return (lower, upper) if trans == "N" else (upper, lower)
