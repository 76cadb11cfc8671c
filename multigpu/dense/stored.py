"""A factor's stored columns, and all that can be done with them whatever made them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType
from multigpu.dense import substitution
from multigpu.dense.checks import check_sides
from multigpu.dense.columns import Column, Shard
from multigpu.dense.conditioning import Suspicion, scale_for, warn_if_ill_conditioned
from multigpu.dense.extraction import Summary, Triangle, extract, summarize
from multigpu.dense.factor import unless_closed
from multigpu.dense.loading import Reading, copy_column, load
from multigpu.dense.schedule import Method, choose_layout, factorize
from multigpu.dense.setting import Setting
from multigpu.dense.substitution import Pass, Sides
from multigpu.dense.sweeps import Sweep, adjoint
from multigpu.errors import SingularMatrixError
from multigpu.runtime.data.arrays import asarray, to_numpy
from multigpu.runtime.data.operands import as_operand, common_dtype, is_dask
from multigpu.runtime.data.regions import Pieces, bring
from multigpu.runtime.execution.executor import Executor, executor_of
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.runtime.layout import Layout


class Stored:
    """Finished block columns, where they were made."""

    def __init__(
        self, executor: Executor, layout: Layout, columns: list[Handle], dtype: DType
    ) -> None:
        self.executor, self.layout, self.dtype = executor, layout, dtype
        self.least_rcond = float(np.finfo(dtype).eps)
        """Below this, a solve warns."""
        self._columns: list[Handle] | None = columns
        self._summary: Summary | None = None
        self._rcond: float | None = None

    @classmethod
    def factor(cls, on: Setting, method: Method, a: Array, name: str = "a") -> Stored:
        layout, columns = on.executor.run(
            method.name, lambda plan: factorize(plan, on, method, a, name)
        )
        return cls(on.executor, layout, columns, on.dtype)

    @classmethod
    def as_given(cls, on: Setting, a: Array, band: Band) -> Stored:
        """A matrix that is triangular already."""
        reading = Reading("a", band, on.dtype)

        def store(plan: Plan) -> Stored:
            source = plan.source(a)
            layout = choose_layout(plan, source, a.shape, on.block)
            at_once = 2 * len(a) * max(layout.widths, default=0) * on.dtype.itemsize
            roomy = plan.reserve(layout.needs(partial(reading.nbytes, layout)), at_once)
            loading, columns = (partial(reading.region, layout), reading.column, on.dtype), []
            for j in range(layout.count):
                owner = layout.owner(j)
                shard = load(plan, source, {owner: [j]}, *loading, apart=not roomy)[owner]
                columns.append(plan.call(_keep, shard, j, on=owner))
            return cls(on.executor, layout, plan.finish(columns), on.dtype)

        return on.executor.run("solve_triangular", store)

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def columns(self) -> list[Handle]:
        return unless_closed(self._columns)

    @property
    def closed(self) -> bool:
        return self._columns is None

    def close(self) -> None:
        self.executor.release(self._columns or [])
        self._columns = None

    def held(self) -> dict[str, int]:
        return self.executor.held(self.columns)

    def summary(self) -> Summary:
        columns = self.columns
        if self._summary is None:
            self._summary = self.executor.run(
                "summary", lambda plan: summarize(plan, self.layout, columns, self.dtype)
            )
        return self._summary

    def check_diagonal(self) -> None:
        if (zeros := np.flatnonzero(self.summary().diagonal == 0)).size:
            raise SingularMatrixError(zeros[0])

    def triangle(self, triangle: Triangle, pivots: Array | None = None) -> Array:
        arguments = self.layout, self.columns, triangle, self.dtype, pivots
        stored, chunks = self.executor.run(
            "extract", lambda plan: extract(plan, *arguments, in_blocks=self.executor.as_dask)
        )
        return self.executor.array(stored, chunks, self.dtype)

    def solve(self, b: Any, sweeps: Sequence[Sweep], *, check_condition: bool = True) -> Array:
        b = as_operand(b, "b")
        check_sides(self.shape, b)
        solve = partial(self._solve, sweeps, check_condition)
        return by_columns(solve, b, self.shape[0], self.executor, self.dtype)

    def inverse(self, sweeps: Sequence[Sweep]) -> Array:
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"an inverse needs a square matrix, not shape {self.shape}")
        return self._solve(sweeps, True, None)

    def _solve(self, sweeps: Sequence[Sweep], check_condition: bool, b: Array) -> Array:
        n, probe = self.shape[0], check_condition and self._rcond is None
        sides = self.identity(n, n) if b is None else self.sides("b", b, n)
        x, suspicion = self.sweep(sweeps, b, sides, probe=probe)
        if check_condition:
            if self._rcond is None:
                self._rcond = self._confirm(suspicion, sweeps) if suspicion else 1
            warn_if_ill_conditioned(self._rcond, self.least_rcond)
        return x

    def sides(self, name: str, b: Array, kept: int) -> Sides:
        count = b.shape[1] if b.ndim == 2 else 1
        return Sides(name, common_dtype(self, b), len(b), count, kept, b.ndim == 1)

    def identity(self, rows: int, columns: int) -> Sides:
        return Sides("the identity", self.dtype, None, columns, rows)

    def sweep(
        self, sweeps: Sequence[Sweep], b: Array, sides: Sides, *, probe: bool = False
    ) -> tuple[Array, Suspicion | None]:
        executor = self.executor if b is None else executor_of(b, factor=self.executor)
        eps = self.least_rcond if probe else None

        def build(plan: Plan) -> tuple[Array, Suspicion | None]:
            columns = (
                self.columns if executor.backend is self.executor.backend else self._copy_to(plan)
            )
            through, suspicion = Pass(self.layout, columns[: self.layout.panels], sweeps), None
            if not (executor.as_dask and columns and sides.columns > self.layout.widths[0]):
                stored, chunks, suspicion = substitution.few(plan, through, b, sides, eps)
                return executor.array(stored, chunks, sides.dtype), suspicion
            if probe:
                suspicion = substitution.few(plan, through, None, self.identity(0, 0), eps)[2]
            return executor.array(
                *substitution.many(plan, through, b, sides), sides.dtype
            ), suspicion

        return executor.run("solve", build)

    def _confirm(self, suspicion: Suspicion, sweeps: Sequence[Sweep]) -> float:
        """The reciprocal condition number, from one solve with the adjoint."""
        if not math.isfinite(suspicion.growth):
            return 0
        signs = suspicion.signs.conj() if sweeps[0].trans == "T" else suspicion.signs
        scale = scale_for(suspicion.norm, self.dtype)
        largest = float(np.abs(to_numpy(self._solve(adjoint(sweeps), False, scale * signs))).max())
        return scale / suspicion.norm / largest if 0 < largest < math.inf else 0

    def _copy_to(self, plan: Plan) -> list[Handle]:
        """A factor made in this process follows right-hand sides that are on a GPU or in Dask."""
        handles, pivots = [], self.summary().pivots
        for j, column in enumerate(self.columns[: self.layout.panels]):
            worker = plan.workers[j % len(plan.workers)]
            arrays = [x for x in (column.data, column.extra) if x is not None]
            wholes = [tuple(slice(0, size) for size in x.shape) for x in arrays]
            pieces = [
                plan.inline(list, bring(plan, plan.source(x), whole, to=worker))
                for x, whole in zip(arrays, wholes, strict=True)
            ]
            own = (
                None if column.swaps is None else pivots[column.start : column.stop] - column.start
            )
            bare = Column(column.start, column.top, None, column.norm, zero_pivot=column.zero_pivot)
            handles.append(
                plan.call(_adopt, vars(bare), wholes, self.dtype, pieces, own, on=worker)
            )
        return plan.finish(handles)


def _keep(backend: Backend, shard: Shard, index: int) -> Column:
    return shard.take(index, 0)


def _adopt(
    backend: Backend,
    fields: dict[str, Any],
    wholes: list[tuple[slice, ...]],
    dtype: DType,
    pieces: list[list[Pieces]],
    pivots: Array | None,
) -> Column:
    reading = Reading("the factor", WHOLE, dtype)
    copies = (
        copy_column(backend, reading, *one)[0].data for one in zip(wholes, pieces, strict=True)
    )
    swaps = None if pivots is None else backend.swaps(pivots)
    return replace(Column(**fields), data=next(copies), extra=next(copies, None), swaps=swaps)


def by_columns(
    function: Callable[[Array], Array], b: Array, rows: int, factor: Executor, dtype: DType
) -> Array:
    """Apply a factor's `function` of columns, whose results have `rows`, to a stack as well."""
    if b.ndim <= 2:
        return function(b)
    *batch, n, k = b.shape
    executor = executor_of(b, factor=factor)
    if not b.size:
        meta = executor.meta(b.ndim, common_dtype(np.empty(0, dtype), b))
        x = np.zeros_like(meta, shape=(*batch, rows, k))
        return asarray(x) if executor.as_dask else x
    if is_dask(b):  # so that reshaping joins no chunks
        b = b.rechunk((tuple(filter(None, b.chunks[0])), *[-1] * (b.ndim - 1)), method="tasks")
    x = function(b.transpose(len(batch), *range(len(batch)), len(batch) + 1).reshape(n, -1))
    x = x.reshape(rows, *batch, k).transpose(*range(1, len(batch) + 1), 0, len(batch) + 1)
    return asarray(x) if executor.as_dask else x
