"""Triangular solves with stored block columns: the right-hand sides travel, the factor does not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from multigpu.backend.protocol import WHOLE, Array, Backend, DType, Trans
from multigpu.dense import conditioning
from multigpu.dense.columns import Column, check_stamp
from multigpu.dense.conditioning import PROBES, Suspicion
from multigpu.dense.loading import Reading, checked, copy_column
from multigpu.errors import SingularMatrixError
from multigpu.runtime.layout import Layout
from multigpu.runtime.parcel import Parcel
from multigpu.runtime.plan import Chunks, Handle, Plan
from multigpu.runtime.regions import Pieces, Region, bring, spans
from multigpu.runtime.telemetry import Work

_NARROWEST_GROUP = 256


class Sweep(NamedTuple):
    """x = op(T)^-1 x, for a triangle T of the stored columns; `swapped` adds their row swaps."""

    lower: bool
    trans: Trans = "N"
    unit: bool = False
    swapped: bool = False

    def order(self, count: int) -> range:
        return range(count) if self.lower == (self.trans == "N") else range(count - 1, -1, -1)


def adjoint(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """The sweeps that solve with the conjugate transpose, or for "T" with the matrix itself."""
    return [sweep._replace(trans="C" if sweep.trans == "N" else "N") for sweep in reversed(sweeps)]


def substitute(backend: Backend, sweep: Sweep, column: Column, x: Array) -> None:
    diagonal, rest = (
        part if part.dtype == x.dtype else _converted(backend, part, x.dtype)
        for part in (column.diagonal, column.below if sweep.lower else column.above)
    )
    x_k = x[column.start : column.stop]
    x_rest = x[column.stop :] if sweep.lower else x[: column.start]
    if sweep.trans == "N":
        if sweep.swapped:
            backend.swap_rows(x[column.start :], column.swaps)
        # x[k] = T[k, k]^-1 x[k];  x[rest] -= T[rest, k] x[k]
        backend.trsm(diagonal, x_k, lower=sweep.lower, unit=sweep.unit)
        backend.gemm(rest, x_k, out=x_rest)
    else:
        # x[k] = op(T[k, k])^-1 (x[k] - op(T[rest, k]) x[rest])
        backend.gemm(rest, x_rest, trans_a=sweep.trans, out=x_k)
        backend.trsm(diagonal, x_k, lower=sweep.lower, trans=sweep.trans, unit=sweep.unit)
        if sweep.swapped:
            backend.swap_rows(x[column.start :], column.swaps, undo=True)


def _converted(backend: Backend, a: Array, dtype: DType) -> Array:
    out = backend.empty(len(a), a.shape[1], dtype)
    backend.copy(a, out=out)
    return out


@dataclass(eq=False)
class _Sides(Parcel):
    """Right-hand sides on their way through the sweeps, after `step` columns."""

    shrinks = True
    x: Array
    step: int = 0
    norm: float = 0
    probe_scale: float = 0

    def arrays(self) -> Iterable[Array]:
        return [] if (x := self.x) is None else [x]


class Solution(NamedTuple):
    stored: list[Handle]
    chunks: Chunks
    suspicion: Suspicion | None


def solve(
    plan: Plan,
    layout: Layout,
    columns: Sequence[Handle],
    sweeps: Sequence[Sweep],
    b: Array,
    dtype: DType,
    *,
    probe_eps: float | None,
    in_groups: bool,
) -> Solution:
    """Apply `sweeps` to the matrix or vector `b`. Given the factor's `probe_eps`, also probe it."""
    n, count = len(b), b.shape[1] if b.ndim == 2 else 1
    widest = max(_NARROWEST_GROUP, *layout.widths, 1) if in_groups else count
    widths = (
        tuple(min(widest, count - start) for start in range(0, count, widest)) if count else (0,)
    )
    source, holders = plan.source(b), plan.holders(columns)
    steps = [(sweep, k) for sweep in sweeps for k in sweep.order(layout.count)]
    legs = [(w, list(leg)) for w, leg in groupby(steps, key=lambda step: holders[step[1]])]
    team = list(dict.fromkeys(holders)) or plan.workers[:1]
    plan.reserve(dict.fromkeys(team, 2 * n * count * dtype.itemsize // len(team)))

    results: list[Handle] = []
    reports: list[Handle] = []
    for g, span in enumerate(spans(widths)):
        # Many groups start and end spread over the workers, and only a few are under way at once.
        home = team[g % len(team)] if len(widths) > 1 or not legs else legs[0][0]
        gate = reports[g - 2 * len(team)] if g >= 2 * len(team) else None
        region, probes = (slice(0, n), span), PROBES if probe_eps and not g and n else 0
        pieces = bring(plan, source, region[: b.ndim], to=home)
        sides = plan.call(_start, Reading("b", WHOLE, dtype), region, pieces, probes, gate, on=home)
        done = 0
        for worker, leg in legs:
            cost = _cost(layout, leg, widths[g] + probes, dtype)
            sides = plan.call(
                _advance, sides, done, [sweep for sweep, _ in leg], [columns[k] for _, k in leg],
                probes, on=worker, work=Work(done, *cost), priority=-g,
            )  # fmt: skip
            done += len(leg)
        last = legs[-1][0] if legs else home
        end = home if len(widths) > 1 else last
        results.append(plan.call(_result, sides, widths[g], b.ndim, on=end))
        reports.append(plan.call(_report, sides, probes, probe_eps, on=last))

    chunks = ((n,), widths)[: b.ndim]
    report, *stored = plan.finish([reports[0], *plan.as_chunks(results, chunks)])
    return Solution(stored, chunks, plan.fetch([report])[0] if probe_eps else None)


def _cost(
    layout: Layout, leg: list[tuple[Sweep, int]], sides: int, dtype: DType
) -> tuple[int, int]:
    entries = 0
    for sweep, k in leg:
        span = layout.span(k)
        rest = layout.shape[0] - span.stop if sweep.lower else span.start
        entries += layout.widths[k] * (2 * rest + layout.widths[k]) // 2
    return entries * sides * (8 if dtype.kind == "c" else 2), entries * dtype.itemsize


def _start(
    backend: Backend,
    reading: Reading,
    region: Region,
    parcels: list[Pieces],
    probes: int,
    gate: object,
) -> _Sides:
    as_matrices = [
        Pieces([(w, x) if x.ndim == 2 else ((*w, slice(0, 1)), x[:, None]) for w, x in p.items])
        for p in parcels
    ]
    copy = copy_column(backend, reading, region, as_matrices, spare=probes)
    return _Sides(checked(backend, reading, *copy).data)


def _advance(
    backend: Backend,
    sides: _Sides,
    step: int,
    sweeps: list[Sweep],
    columns: list[Column],
    probes: int,
) -> _Sides:
    x, sides.x = sides.x, None
    check_stamp(None if x is None else sides.step, step)
    scale = sides.probe_scale
    if probes and not step:
        scale = conditioning.fill_probes(backend, x[:, -probes:], columns[0].norm)
    for sweep, column in zip(sweeps, columns, strict=True):
        if column.zero_pivot is not None:
            raise SingularMatrixError(column.zero_pivot)
        substitute(backend, sweep, column, x)
    return _Sides(x, step + len(columns), max(sides.norm, *(c.norm for c in columns)), scale)


def _result(backend: Backend, sides: _Sides, width: int, ndim: int) -> Array:
    x = sides.x[:, :width] if ndim == 2 else sides.x[:, 0]
    return x if x.shape == sides.x.shape and x.flags.f_contiguous else x.copy(order="F")


def _report(backend: Backend, sides: _Sides, probes: int, eps: float) -> Suspicion | None:
    if not probes:
        return None
    return conditioning.inspect_probes(sides.x[:, -probes:], sides.probe_scale, sides.norm, eps)
