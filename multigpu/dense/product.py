"""Products of matrices on the workers. The largest of the three matrices stays where it is.

Usually the block columns of the result stay with those of b, and the panels of a stream past them;
or the same happens to the transposes. If the result is small, each worker multiplies what it holds.
"""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, Trans
from multigpu.dense.columns import Column, Panel, Shard
from multigpu.dense.combination import combine
from multigpu.dense.loading import load
from multigpu.dense.operand import Operand, View, multiply
from multigpu.dense.setting import Setting
from multigpu.dense.streaming import STEPS_AHEAD, Step, gate_after, stream
from multigpu.runtime.data.regions import Pieces, Region
from multigpu.runtime.execution.plan import CLIENT, Chunks, Handle, Plan
from multigpu.runtime.layout import Layout, default_width
from multigpu.runtime.monitoring.telemetry import Work, flops_in


class NotFinite(Exception):
    """A product that was to be checked holds NaN or infinity."""


class _Output(NamedTuple):
    flipped: bool
    checked: bool

    def of(self, backend: Backend, c: Array) -> Array:
        suspect = self.checked and not np.isfinite(backend.sizes(c)[0]).all()
        if suspect and not backend.xp.isfinite(c).all():  # finite entries can overflow a sum
            raise NotFinite
        return c.T if self.flipped else c


def product(
    on: Setting, a: Array, b: Array, ops: tuple[Trans, Trans] = ("N", "N"), *, checked: bool = False
) -> Array:
    """op(a) @ op(b)"""
    (m, k), n = a.shape[:: 1 if ops[0] == "N" else -1], b.shape[ops[1] == "N"]
    if not (m and n and k):
        return combine(on, (m, n))

    def build(plan: Plan) -> Array:
        x, y = (Operand.of(plan, *pair, on.dtype) for pair in zip((a, b), ops, strict=True))
        count = len(plan.workers)  # what each way moves, in entries:
        columns = count * m * k + y.moved(cut=1)
        rows = count * k * n + x.moved(cut=0)
        inner = count * m * n + x.moved(cut=1) + y.moved(cut=0)
        small = 4 * count * m * n <= k * max(m, n)
        if not on.executor.as_dask or (small and inner <= min(rows, columns)):
            handles, chunks = _by_inner(plan, on, x, y, _Output(False, checked))
        elif columns <= rows:
            handles, chunks = _by_columns(plan, on, x, y, _Output(False, checked))
        else:
            handles, chunks = _by_columns(plan, on, y.T, x.T, _Output(True, checked))
        return on.executor.array(plan.finish(plan.as_chunks(handles, chunks)), chunks, on.dtype)

    return on.executor.run("matmul", build)


def _by_columns(
    plan: Plan, on: Setting, a: Operand, b: Operand, output: _Output
) -> tuple[list[Handle], Chunks]:
    (m, k), n, size = a.shape, b.shape[1], on.dtype.itemsize
    layout, lying = on.columns(plan, (max(m, k), n)), b.strips(plan)
    if lying and not on.block:
        edges = (0, *accumulate(span.stop - span.start for span, _ in lying))
        layout = Layout((m, n), edges, tuple(worker for _, worker in lying))
    depth = min(k, on.block or default_width(plan.backend_name, k, len(plan.workers)))

    def nbytes(j: int) -> int:
        return (m + k * (not lying or bool(on.block))) * layout.widths[j] * size

    def step(i: int, inner: slice) -> Step:
        def panel(gate: list[Handle]) -> Handle:
            region = slice(0, m), inner
            worker = a.nearest(plan, region, turn=i)
            return plan.call(_panel, a.view, region, a.bring(plan, region, worker), gate, on=worker)

        def work(own: list[int]) -> Work:
            entries = m * sum(layout.widths[j] for j in own)
            flops = flops_in(on.dtype, 2 * entries * (inner.stop - inner.start))
            return Work(i, flops, 2 * entries * size)

        return Step(panel, _accumulate, work)

    in_flight = (STEPS_AHEAD + 1) * m * depth * size
    roomy = plan.reserve(layout.needs(nbytes, in_flight), at_once=in_flight + 2 * nbytes(0))
    steps = [step(i, slice(at, min(at + depth, k))) for i, at in enumerate(range(0, k, depth))]
    results, gate = [], list[Handle]()
    for these in layout.rounds(lambda j: (m + k) * layout.widths[j] * size, plan.capacity):
        shares = layout.shares(these)
        shards = load(
            plan, b.source, shares, lambda j: b.view.within((slice(0, k), layout.span(j))),
            partial(_start, b.view, m), on.dtype, apart=not roomy, gate=gate,
        )  # fmt: skip
        shards = stream(plan, shards, shares, steps)
        gate = gate_after(plan, shards)
        for j in these:
            owner = layout.owner(j)
            results.append(plan.call(_chunk, shards[owner], j, len(steps), output, on=owner))
    return results, (layout.widths, (m,)) if output.flipped else ((m,), layout.widths)


def _start(
    view: View, rows: int, backend: Backend, stored: Region, payloads: list[Pieces]
) -> Column:
    """A block column of the result, with b's beside it."""
    b = view.matrix(backend, view.within(stored), payloads)
    return Column(0, 0, backend.xp.empty((rows, b.shape[1]), b.dtype, order="F"), extra=b)


def _panel(
    backend: Backend, view: View, region: Region, payloads: list[Pieces], gate: object
) -> Panel:
    return Panel(Column(region[1].start, 0, view.matrix(backend, region, payloads)), top=0)


def _accumulate(backend: Backend, panel: Column, column: Column) -> None:
    # C[:, j] += A[:, k] B[k, j]
    b = column.extra[panel.start : panel.stop]
    multiply(backend, panel.data, b, out=column.data, add=panel.start > 0)


def _chunk(backend: Backend, shard: Shard, index: int, steps: int, output: _Output) -> Array:
    return output.of(backend, shard.take_finished(index, steps))


def _by_inner(
    plan: Plan, on: Setting, a: Operand, b: Operand, output: _Output
) -> tuple[list[Handle], Chunks]:
    m, n, dtype = a.shape[0], b.shape[1], a.view.dtype
    larger = a if m >= n else b.T
    strips, brought = larger.strips(plan), 0
    if not strips:
        spread = on.executor.as_dask and (on.block or larger.source.blocks[0, 0][1] == CLIENT)
        if spread or len(larger.source.blocks) > 1:
            layout, brought = on.columns(plan, larger.shape), m + n
            strips = [(layout.span(j), layout.owner(j)) for j in range(layout.count)]
        else:
            whole = slice(0, larger.shape[1])
            strips = [(whole, larger.nearest(plan, (slice(0, 1), whole), turn=0))]
    widest = max(span.stop - span.start for span, _ in strips)
    most = max(1, plan.capacity // (4 * (m + n) * widest * dtype.itemsize))
    needs = Counter({worker: 2 * m * n * dtype.itemsize for _, worker in strips})
    for span, worker in strips:
        needs[worker] += brought * (span.stop - span.start) * dtype.itemsize
    plan.reserve(needs, at_once=(2 * m * n + (m + n) * widest * most) * dtype.itemsize)

    partials = []
    for worker, group in groupby(sorted(strips, key=lambda strip: strip[1]), lambda s: s[1]):
        own, total = [span for span, _ in group], None
        for these in (own[i : i + most] for i in range(0, len(own), most)):
            regions = [((slice(0, m), span), (span, slice(0, n))) for span in these]
            left = [plan.inline(list, a.bring(plan, region, worker)) for region, _ in regions]
            right = [plan.inline(list, b.bring(plan, region, worker)) for _, region in regions]
            depth = sum(span.stop - span.start for span in these)
            work = Work(None, flops_in(dtype, 2 * m * n * depth), (m + n) * depth * dtype.itemsize)
            arguments = a.view, b.view, regions, left, right, total
            total = plan.call(_partial, *arguments, on=worker, work=work)
        partials.append(total)
    return [plan.call(_total, partials, output, on=strips[0][1])], ((m,), (n,))


def _partial(
    backend: Backend,
    a: View,
    b: View,
    regions: list[tuple[Region, Region]],
    left: list[list[Pieces]],
    right: list[list[Pieces]],
    earlier: Column | None,
) -> Column:
    shape = regions[0][0][0].stop, regions[0][1][1].stop
    out = earlier.data.copy("F") if earlier else backend.xp.empty(shape, a.dtype, order="F")
    for i, (of_a, of_b) in enumerate(regions):
        x, y = a.matrix(backend, of_a, left[i]), b.matrix(backend, of_b, right[i])
        multiply(backend, x, y, out=out, add=bool(i or earlier))
    return Column(0, 0, out)


def _total(backend: Backend, partials: list[Column], output: _Output) -> Array:
    with np.errstate(all="ignore"):
        return output.of(backend, sum((p.data.T for p in partials[1:]), partials[0].data.T).T)
