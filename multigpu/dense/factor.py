"""A factor's stored columns, and all that can be done with them whatever made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Backend, DType
from multigpu.dense import substitution
from multigpu.dense.checks import check_sides
from multigpu.dense.columns import Column
from multigpu.dense.conditioning import Suspicion, scale_for, warn_if_ill_conditioned
from multigpu.dense.extraction import Summary, Triangle, extract, summarize
from multigpu.dense.loading import Reading, copy_column
from multigpu.dense.schedule import Method, factorize
from multigpu.dense.substitution import Sweep
from multigpu.runtime.arrays import asarray, to_numpy
from multigpu.runtime.layout import Layout
from multigpu.runtime.operands import as_operand, common_dtype, is_dask
from multigpu.runtime.plan import Handle, Plan
from multigpu.runtime.regions import Pieces, bring
from multigpu.runtime.site import Where, site_of


class Stored:
    """Finished block columns, where they were made."""

    def __init__(self, site: Where, layout: Layout, columns: list[Handle], dtype: DType) -> None:
        self.site, self.layout, self.dtype = site, layout, dtype
        self._columns: list[Handle] | None = columns
        self._summary: Summary | None = None
        self._rcond: float | None = None

    @classmethod
    def factor(cls, method: Method, a: Array, block: int | None, *others: Array) -> Stored:
        """Factor `a` where, and in the dtype that, it and `others` call for."""
        site, dtype = site_of(a, *others), common_dtype(a, *others)
        layout, columns = site.run(
            method.name, lambda plan: factorize(plan, method, a, dtype, block)
        )
        return cls(site, layout, columns, dtype)

    @property
    def columns(self) -> list[Handle]:
        if self._columns is None:
            raise ValueError("this factor has been closed; factor the matrix again")
        return self._columns

    @property
    def closed(self) -> bool:
        return self._columns is None

    def close(self) -> None:
        self.site.release(self._columns or [])
        self._columns = None

    def summary(self) -> Summary:
        columns = self.columns
        if self._summary is None:
            self._summary = self.site.run(
                "summary", lambda plan: summarize(plan, self.layout, columns, self.dtype)
            )
        return self._summary

    def triangle(self, triangle: Triangle, pivots: Array | None = None) -> Array:
        arguments = self.layout, self.columns, triangle, self.dtype, pivots
        stored, chunks = self.site.run(
            "extract", lambda plan: extract(plan, *arguments, in_blocks=self.site.as_dask)
        )
        return self.site.array(stored, chunks, self.dtype)

    def solve(self, b: Any, sweeps: Sequence[Sweep], *, check_condition: bool = True) -> Array:
        b = as_operand(b, "b")
        check_sides(self.layout.shape, b)
        if b.ndim > 2:
            return self._solve_stack(b, sweeps, check_condition)
        x, suspicion = self._sweep(b, sweeps, probe=check_condition and self._rcond is None)
        if check_condition:
            if self._rcond is None:
                self._rcond = self._confirm(suspicion, sweeps) if suspicion else 1
            warn_if_ill_conditioned(self._rcond, self.dtype)
        return x

    def _solve_stack(self, b: Array, sweeps: Sequence[Sweep], check_condition: bool) -> Array:
        """A stack of right-hand sides is so many more columns."""
        *batch, n, k = b.shape
        site = site_of(b, factor=self.site)
        if not b.size:
            x = np.empty_like(site.meta(b.ndim, common_dtype(self, b)), shape=b.shape)
            return asarray(x) if site.as_dask else x
        if is_dask(b):  # so that reshaping joins no chunks
            b = b.rechunk((tuple(filter(None, b.chunks[0])), *[-1] * (b.ndim - 1)), method="tasks")
        rows_first = b.transpose(len(batch), *range(len(batch)), len(batch) + 1)
        x = self.solve(rows_first.reshape(n, -1), sweeps, check_condition=check_condition)
        x = x.reshape(n, *batch, k).transpose(*range(1, len(batch) + 1), 0, len(batch) + 1)
        return asarray(x) if site.as_dask else x

    def _sweep(
        self, b: Array, sweeps: Sequence[Sweep], *, probe: bool
    ) -> tuple[Array, Suspicion | None]:
        site, dtype = site_of(b, factor=self.site), common_dtype(self, b)
        eps = float(np.finfo(self.dtype).eps) if probe else None

        def build(plan: Plan) -> substitution.Solution:
            columns = self.columns if site.backend is self.site.backend else self._copy_to(plan)
            options = self.layout, columns, sweeps, b, dtype
            return substitution.solve(plan, *options, probe_eps=eps, in_groups=site.as_dask)

        stored, chunks, suspicion = site.run("solve", build)
        return site.array(stored, chunks, dtype), suspicion

    def _confirm(self, suspicion: Suspicion, sweeps: Sequence[Sweep]) -> float:
        """The reciprocal condition number, from one solve with the adjoint."""
        if not math.isfinite(suspicion.growth):
            return 0
        signs = suspicion.signs.conj() if sweeps[0].trans == "T" else suspicion.signs
        scale = scale_for(suspicion.norm, self.dtype)
        y, _ = self._sweep(scale * signs, substitution.adjoint(sweeps), probe=False)
        largest = float(np.abs(to_numpy(y)).max())
        return scale / suspicion.norm / largest if 0 < largest < math.inf else 0

    def _copy_to(self, plan: Plan) -> list[Handle]:
        """A factor made in this process follows right-hand sides that are on a GPU or in Dask."""
        handles, pivots = [], self.summary().pivots
        for j, column in enumerate(self.columns):
            worker = plan.workers[j % len(plan.workers)]
            whole = tuple(slice(0, size) for size in column.data.shape)
            pieces = bring(plan, plan.source(column.data), whole, to=worker)
            own = (
                None if column.swaps is None else pivots[column.start : column.stop] - column.start
            )
            bare = Column(column.start, column.top, None, column.norm, zero_pivot=column.zero_pivot)
            handles.append(plan.call(_adopt, vars(bare), whole, self.dtype, pieces, own, on=worker))
        return plan.finish(handles)


def _adopt(
    backend: Backend,
    fields: dict[str, Any],
    whole: tuple[slice, ...],
    dtype: DType,
    pieces: list[Pieces],
    pivots: Array | None,
) -> Column:
    copy, _ = copy_column(backend, Reading("the factor", WHOLE, dtype), whole, pieces)
    swaps = None if pivots is None else backend.swaps(pivots)
    return replace(Column(**fields), data=copy.data, swaps=swaps)


class Factor:
    """What the public factor classes share."""

    _stored: Stored

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix."""
        return self._stored.layout.shape

    @property
    def dtype(self) -> DType:
        """The dtype of the factor."""
        return self._stored.dtype

    def close(self) -> None:
        """Free the factor's memory. Arrays already taken from it stay valid."""
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self._stored.closed else ""
        return f"<multigpu.{type(self).__name__}: shape {self.shape}, {self.dtype}{state}>"
