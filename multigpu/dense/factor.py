"""A factor's stored columns, and all that can be done with them whatever made them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from multigpu.backend.protocol import WHOLE, Array, Backend, DType
from multigpu.dense import substitution
from multigpu.dense.columns import Column
from multigpu.dense.conditioning import Suspicion, scale_for
from multigpu.dense.extraction import Summary, Triangle, extract, summarize
from multigpu.dense.loading import Reading, copy_column
from multigpu.dense.schedule import Method, factorize
from multigpu.dense.substitution import Sweep
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.arrays import to_numpy
from multigpu.runtime.graph import ClusterSite
from multigpu.runtime.immediate import ProcessSite
from multigpu.runtime.layout import Layout
from multigpu.runtime.operands import as_operand, common_dtype, positive_integer
from multigpu.runtime.plan import Handle, Plan
from multigpu.runtime.regions import Pieces, bring
from multigpu.runtime.site import site_of
from multigpu.runtime.warning import warn

Where = ProcessSite | ClusterSite


def check_matrix(a: Array, block: object, *, square: bool) -> int | None:
    """Refuse what is not one matrix. Returns `block` as an integer or None."""
    if a.ndim != 2 or (square and a.shape[0] != a.shape[1]):
        raise ValueError(f"a must be one {'square ' * square}matrix, not of shape {a.shape}")
    return None if block is None else positive_integer("block", block)


def check_sides(shape: tuple[int, ...], b: Array) -> None:
    if b.ndim not in (1, 2) or shape != (b.shape[0],) * 2:
        raise ValueError(
            f"a must be square and b have as many rows, but their shapes are {shape} and {b.shape}"
        )


def _in_blocks(site: Where) -> bool:
    return isinstance(site, ClusterSite) or site.as_dask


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
            "extract", lambda plan: extract(plan, *arguments, in_blocks=_in_blocks(self.site))
        )
        return self.site.array(stored, chunks, self.dtype)

    def solve(self, b: Any, sweeps: Sequence[Sweep], *, check_condition: bool = True) -> Array:
        b = as_operand(b, "b")
        check_sides(self.layout.shape, b)
        x, suspicion = self._sweep(b, sweeps, probe=check_condition and self._rcond is None)
        if check_condition:
            if self._rcond is None:
                self._rcond = self._confirm(suspicion, sweeps) if suspicion else 1
            if not self._rcond >= np.finfo(self.dtype).eps:
                warn(
                    f"the matrix is singular to working precision (reciprocal condition about "
                    f"{self._rcond:.1e}), so the solution may have no correct digit; scale its "
                    "rows and columns, add to its diagonal, or use a wider dtype",
                    IllConditionedWarning,
                )
        return x

    def _sweep(
        self, b: Array, sweeps: Sequence[Sweep], *, probe: bool
    ) -> tuple[Array, Suspicion | None]:
        site, dtype = site_of(b, factor=self.site), common_dtype(self, b)
        eps = float(np.finfo(self.dtype).eps) if probe else None

        def build(plan: Plan) -> substitution.Solution:
            stays = isinstance(site, ProcessSite) and site.backend is self._backend()
            columns = self.columns if site is self.site or stays else self._copy_to(plan)
            options = self.layout, columns, sweeps, b, dtype
            return substitution.solve(plan, *options, probe_eps=eps, in_groups=_in_blocks(site))

        stored, widths, suspicion = site.run("solve", build)
        return site.array(stored, ((len(b),), widths)[: b.ndim], dtype), suspicion

    def _confirm(self, suspicion: Suspicion, sweeps: Sequence[Sweep]) -> float:
        """The reciprocal condition number, from one solve with the adjoint."""
        if not math.isfinite(suspicion.growth):
            return 0
        adjoint = [s._replace(trans="C" if s.trans == "N" else "N") for s in reversed(sweeps)]
        signs = suspicion.signs.conj() if sweeps[0].trans == "T" else suspicion.signs
        scale = scale_for(suspicion.norm, self.dtype)
        y, _ = self._sweep(scale * signs, adjoint, probe=False)
        largest = float(np.abs(to_numpy(y)).max())
        return scale / suspicion.norm / largest if 0 < largest < math.inf else 0

    def _backend(self) -> Backend | None:
        return self.site.backend if isinstance(self.site, ProcessSite) else None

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
