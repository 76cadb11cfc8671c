"""Sweeping right-hand sides through stored block columns.

A few right-hand sides travel from owner to owner, and the factor stays. Many are dealt to the
workers, and the factor's columns stream past them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from multigpu.backend.protocol import WHOLE, Array, Backend, DType
from multigpu.dense import conditioning
from multigpu.dense.columns import Column, Shard, check_stamp
from multigpu.dense.conditioning import PROBES, Suspicion
from multigpu.dense.loading import Reading, checked, copy_column, load
from multigpu.dense.streaming import STEPS_AHEAD, Step, gate_after, lend, stream
from multigpu.dense.sweeps import Sweep
from multigpu.errors import SingularMatrixError
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import Pieces, Region, bring
from multigpu.runtime.execution.plan import Chunks, Handle, Plan, Source
from multigpu.runtime.layout import Layout
from multigpu.runtime.monitoring.telemetry import Work


class Sides(NamedTuple):
    """The right-hand sides, less their entries. Zeros pad them to the height of the factor."""

    name: str
    dtype: DType
    rows: int | None
    """That are given; None for the columns of the identity."""
    columns: int
    kept: int
    """The rows of the result."""
    vector: bool = False

    def source(self, plan: Plan, b: Array) -> Source:
        return Source(((0,), (0,)), {}) if self.rows is None else plan.source(b)

    def column(
        self, backend: Backend, region: Region, payloads: list[Pieces], spare: int = 0
    ) -> Column:
        if self.vector:
            payloads = [
                Pieces([((*w, slice(0, 1)), x[:, None]) for w, x in p.items]) for p in payloads
            ]
        reading = Reading(self.name, WHOLE, self.dtype)
        column, sums = copy_column(backend, reading, region, payloads, spare)
        if (given := self.rows or 0) < len(column.data):
            column.data.T[:, given:] = 0
        if self.rows is None:
            index = backend.xp.arange(len(sums))
            column.data[column.start + index, index] = 1
        return checked(backend, reading, column, sums)

    def result(self, x: Array, width: int) -> Array:
        wanted = x[: self.kept, 0] if self.vector else x[: self.kept, :width]
        return wanted if wanted.shape == x.shape and x.flags.f_contiguous else wanted.T.copy().T


class Pass(NamedTuple):
    """A factor, and the sweeps to make through it."""

    layout: Layout
    columns: Sequence[Handle]
    sweeps: Sequence[Sweep]

    def steps(self) -> list[tuple[Sweep, int]]:
        return [(sweep, k) for sweep in self.sweeps for k in sweep.order(self.layout.panels)]


@dataclass(eq=False)
class _Traveller(DevicePayload):
    """Right-hand sides on their way through the sweeps, after `step` columns."""

    shrinks = True
    x: Array
    step: int = 0
    norm: float = 0
    probe_scale: float = 0

    def arrays(self) -> Iterable[Array]:
        return [] if (x := self.x) is None else [x]


def few(
    plan: Plan, through: Pass, b: Array, sides: Sides, probe_eps: float | None
) -> tuple[list[Handle], Chunks, Suspicion | None]:
    """The result as one chunk. Given the factor's `probe_eps`, also probe its condition."""
    layout, holders = through.layout, plan.holders(through.columns)
    height, probes = layout.shape[0], PROBES if probe_eps and layout.shape[0] else 0
    nbytes = 2 * height * sides.columns * sides.dtype.itemsize
    plan.reserve(dict.fromkeys(holders or plan.workers[:1], nbytes))

    legs: list[tuple[str, list[tuple[Sweep, int]]]] = []
    most = max(
        1,
        plan.capacity
        // (4 * max(1, height * max(layout.widths, default=0)) * sides.dtype.itemsize),
    )
    for sweep, k in through.steps():
        if not legs or legs[-1][0] != holders[k] or len(legs[-1][1]) >= most:
            legs.append((holders[k], []))
        legs[-1][1].append((sweep, k))

    worker, region = (
        legs[0][0] if legs else plan.workers[0],
        (slice(0, height), slice(0, sides.columns)),
    )
    pieces = bring(plan, sides.source(plan, b), region[: 2 - sides.vector], to=worker)
    x, done = plan.call(_start, sides, region, pieces, probes, on=worker), 0
    for worker, leg in legs:
        works = [sweep.work(layout, k, sides.columns + probes, sides.dtype) for sweep, k in leg]
        work = Work(done, sum(w.flops for w in works), sum(w.bytes for w in works))
        sweeps, columns = [sweep for sweep, _ in leg], [through.columns[k] for _, k in leg]
        x = plan.call(_advance, x, done, sweeps, columns, probes, on=worker, work=work)
        done += len(leg)

    chunks = ((sides.kept,), (sides.columns,))[: 2 - sides.vector]
    results = plan.as_chunks([plan.call(_result, x, sides, on=worker)], chunks)
    reports = [plan.call(_report, x, probe_eps, on=worker)] if probes else []
    stored, *report = plan.finish([*results, *reports])
    return [stored], chunks, plan.fetch(report)[0] if report else None


def _start(
    backend: Backend, sides: Sides, region: Region, payloads: list[Pieces], probes: int
) -> _Traveller:
    return _Traveller(sides.column(backend, region, payloads, probes).data)


def _advance(
    backend: Backend,
    sides: _Traveller,
    step: int,
    sweeps: list[Sweep],
    columns: list[Column],
    probes: int,
) -> _Traveller:
    x, sides.x = sides.x, None
    check_stamp(None if x is None else sides.step, step)
    scale = sides.probe_scale
    if probes and not step:
        scale = conditioning.fill_probes(backend, x[:, -probes:], columns[0].norm)
    for sweep, column in zip(sweeps, columns, strict=True):
        if column.zero_pivot is not None:
            raise SingularMatrixError(column.zero_pivot)
        sweep(backend, column, Column(0, 0, x))
    return _Traveller(x, step + len(columns), max(sides.norm, *(c.norm for c in columns)), scale)


def _result(backend: Backend, done: _Traveller, sides: Sides) -> Array:
    return sides.result(done.x, sides.columns)


def _report(backend: Backend, done: _Traveller, eps: float) -> Suspicion | None:
    return conditioning.inspect_probes(done.x[:, -PROBES:], done.probe_scale, done.norm, eps)


def many(plan: Plan, through: Pass, b: Array, sides: Sides) -> tuple[list[Handle], Chunks]:
    """The result in block columns."""
    factor, holders = through.layout, plan.holders(through.columns)
    team, height = list(dict.fromkeys(holders)), factor.shape[0]
    width = max(factor.widths[0], -(-sides.columns // max(factor.count, 2 * len(team))))
    layout = Layout(
        (height, sides.columns), (*range(0, sides.columns, width), sides.columns), tuple(team)
    )
    reading, source = Reading(sides.name, WHOLE, sides.dtype), sides.source(plan, b)
    nbytes = partial(reading.nbytes, layout)
    in_flight = (STEPS_AHEAD + 1) * reading.nbytes(factor, 0)
    roomy = plan.reserve(layout.needs(nbytes, in_flight), at_once=in_flight + 2 * nbytes(0))

    def step(sweep: Sweep, k: int) -> Step:
        rows = sweep.rows(factor.span(k))
        return Step(
            partial(plan.call, lend, through.columns[k], *rows, True, on=holders[k]),
            sweep,
            lambda own: sweep.work(factor, k, sum(layout.widths[j] for j in own), sides.dtype),
        )

    steps = [step(*one) for one in through.steps()]
    results, gate = [], list[Handle]()
    for these in (rounds := layout.rounds(nbytes, plan.capacity)):
        shares, regions = layout.shares(these), partial(reading.region, layout)
        apart = not roomy or len(rounds) > 1
        shards = load(
            plan, source, shares, regions, sides.column, sides.dtype, apart=apart, gate=gate
        )
        shards = stream(plan, shards, shares, steps)
        gate = gate_after(plan, shards)
        for j in these:
            owner = layout.owner(j)
            results.append(plan.call(_chunk, shards[owner], j, len(steps), sides, on=owner))
    chunks = (sides.kept,), layout.widths
    return plan.finish(plan.as_chunks(results, chunks)), chunks


def _chunk(backend: Backend, shard: Shard, index: int, steps: int, sides: Sides) -> Array:
    x = shard.take_finished(index, steps)
    return sides.result(x, x.shape[1])
