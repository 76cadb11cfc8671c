"""QR of a tall matrix where its rows lie (Demmel and others, SIAM J. Sci. Comput. 34, 2012).

Each run of rows is factored on its worker. The triangles, stacked, are a shorter tall matrix, which
is factored in the same way. Q is the product of these levels, each of them block diagonal.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from multigpu.backend.protocol import WHOLE, Array, Backend
from multigpu.dense.explicit_qr import WithPlainR
from multigpu.dense.factor import unless_closed
from multigpu.dense.householder import thin_qr
from multigpu.dense.loading import Reading
from multigpu.dense.operand import View, multiply
from multigpu.dense.setting import LOPSIDED, Setting
from multigpu.dense.spreading import Outcome, take
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.operands import common_dtype, is_dask
from multigpu.runtime.data.regions import Pieces, Region, bring, even_sizes, holders_of, spans
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.execution.plan import CLIENT, Plan, Source
from multigpu.runtime.monitoring.telemetry import Work, flops_in

_WIDEST = 4096
_CHILDREN = 8


def is_tall(on: Setting, shape: tuple[int, int]) -> bool:
    """With a block, only a matrix of one block column is: nothing else would spread it."""
    return 0 < shape[1] <= min(on.block or _WIDEST, shape[0] // LOPSIDED)


class _Level(NamedTuple):
    q: Array
    """The diagonal blocks, one above the other."""
    heights: tuple[int, ...]


class Tree(WithPlainR[list[_Level]]):
    """A QR factorization of a matrix that `is_tall`."""

    def __init__(self, on: Setting, a: Array, name: str = "a") -> None:
        def levels() -> tuple[list[_Level], Array]:
            made, r = list[_Level](), a
            while not made or len(made[-1].heights) > 1:
                level, r = _factor_level(on, r, name, a.shape[1] * (_CHILDREN if made else 2))
                made.append(level)
            return made, r

        super().__init__(on, a.shape, on.run("qr", levels, 4 * len(a) * a.shape[1] ** 2))

    def held(self) -> dict[str, int]:
        levels, r = unless_closed(self._parts)
        return self.executor.held([r, *(level.q for level in levels)])

    def q(self, *, last_use: bool = False) -> Array:
        *lower, top = unless_closed(self._parts)[0]
        q = top.q if lower or last_use else _copy(top.q)
        for level in reversed(lower):
            q = _times_level(self._on, level, q, "Q", adjoint=False)
        return q

    def r(self) -> Array:
        return _copy(unless_closed(self._parts)[1])

    def times(self, c: Array, name: str, *, adjoint: bool) -> Array:
        """Q c or Q^H c, for a vector or a matrix."""
        levels = unless_closed(self._parts)[0]
        on = Setting(executor_of(c, factor=self.executor), common_dtype(self, c))
        x = c[:, None] if c.ndim == 1 else c
        for level in levels if adjoint else reversed(levels):
            x = _times_level(on, level, x, name, adjoint=adjoint)
        return finished(x[:, 0]) if c.ndim == 1 else x


def _copy(x: Array) -> Array:
    """Assigning to a Dask array changes that object, and none of its chunks."""
    return x.copy() if is_dask(x) else x.copy("K")


def _runs(plan: Plan, on: Setting, source: Source, least: int) -> list[tuple[int, str]]:
    """Each leaf's height and worker. Neighbouring chunks that lie together are joined."""
    m, n = map(sum, source.chunks)
    if not on.executor.as_dask:
        return [(m, plan.workers[0])]
    stays = len(source.blocks) == 1 and source.blocks[0, 0][1] != CLIENT and not on.block
    if len(source.chunks[0]) == 1 and not stays:
        layout = on.columns(plan, (n, m))
        lying = [(height, layout.owner(j)) for j, height in enumerate(layout.widths)]
    else:
        lying = [(height, source.blocks[i, 0][1]) for i, height in enumerate(source.chunks[0])]
    most = max(2 * least, plan.capacity // (8 * n * on.dtype.itemsize))

    runs: list[tuple[int, str]] = []
    for i, (rows, worker) in enumerate(pair for pair in lying if pair[0]):
        worker = worker if worker in plan.workers else plan.workers[i % len(plan.workers)]
        for height in even_sizes(rows, -(-rows // most)):
            before, owner = runs[-1] if runs else (most, "")
            if runs and (
                min(before, height) < n
                or before < least
                or (owner == worker and before + height <= most)
            ):
                runs[-1] = before + height, owner if before >= height else worker
            else:
                runs.append((height, worker))
    return runs


def _factor_level(on: Setting, a: Array, name: str, least: int) -> tuple[_Level, Array]:
    n, reading = a.shape[1], Reading(name, WHOLE, on.dtype)

    def build(plan: Plan) -> tuple[_Level, Array]:
        source = plan.source(a)
        runs = _runs(plan, on, source, least)
        heights, needs = tuple(height for height, _ in runs), Counter[str]()
        for height, worker in runs:
            needs[worker] += height * n * on.dtype.itemsize
        largest = max(heights) * n * on.dtype.itemsize
        plan.reserve({worker: need + largest for worker, need in needs.items()}, 2 * largest)

        qs, rs = [], []
        for rows, (height, worker) in zip(spans(heights), runs, strict=True):
            region = rows, slice(0, n)
            work = Work(
                None, flops_in(on.dtype, 4 * height * n**2), 2 * height * n * on.dtype.itemsize
            )
            pieces = bring(plan, source, region, to=worker)
            leaf = plan.call(_leaf, reading, region, pieces, on=worker, work=work)
            qs.append(plan.call(take, leaf, 0, on=worker, priority=1))
            rs.append(plan.call(take, leaf, 1, on=worker, priority=1))
        of_q, of_r = (heights, (n,)), ((n,) * len(runs), (n,))
        stored = plan.finish([*plan.as_chunks(qs, of_q), *plan.as_chunks(rs, of_r)])
        q = on.executor.array(stored[: len(runs)], of_q, on.dtype)
        return _Level(q, heights), on.executor.array(stored[len(runs) :], of_r, on.dtype)

    return on.executor.run("qr", build)


def _leaf(backend: Backend, reading: Reading, region: Region, payloads: list[Pieces]) -> Outcome:
    return Outcome(list(thin_qr(backend, reading.column(backend, region, payloads).data)), None)


def _times_level(on: Setting, level: _Level, c: Array, name: str, *, adjoint: bool) -> Array:
    n, count, reading = level.q.shape[1], c.shape[1], Reading(name, WHOLE, on.dtype)
    squares = (n,) * len(level.heights)
    given, made = (level.heights, squares) if adjoint else (squares, level.heights)

    def build(plan: Plan) -> Array:
        q, source = plan.source(level.q), plan.source(c)
        blocks = [(rows, slice(0, n)) for rows in spans(level.heights)]
        workers = [holders_of(q, block)[0] for block in blocks]
        workers = [plan.workers[0] if worker == CLIENT else worker for worker in workers]
        needs = Counter[str]()
        for worker, height in zip(workers, made, strict=True):
            needs[worker] += height * count * on.dtype.itemsize
        plan.reserve(needs, at_once=max(level.heights) * (n + count) * on.dtype.itemsize)

        handles = []
        for block, rows, worker in zip(blocks, spans(given), workers, strict=True):
            region, entries = (rows, slice(0, count)), (block[0].stop - block[0].start) * n
            work = Work(None, flops_in(on.dtype, 2 * entries * count), entries * on.dtype.itemsize)
            pieces = bring(plan, q, block, to=worker), bring(plan, source, region, to=worker)
            arguments = block, reading, region, adjoint, *pieces
            handles.append(plan.call(_times, *arguments, on=worker, work=work))
        chunks = made, (count,)
        return on.executor.array(plan.finish(plan.as_chunks(handles, chunks)), chunks, on.dtype)

    return on.executor.run("apply_q", build)


def _times(
    backend: Backend,
    block: Region,
    reading: Reading,
    region: Region,
    adjoint: bool,
    of_q: list[Pieces],
    of_c: list[Pieces],
) -> Array:
    view = View(adjoint, adjoint, reading.dtype)
    q, c = (
        view.matrix(backend, view.within(block), of_q),
        reading.column(backend, region, of_c).data,
    )
    out = backend.xp.empty((len(q), c.shape[1]), reading.dtype, order="F")
    multiply(backend, q, c, out=out)
    return out
