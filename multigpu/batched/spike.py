"""Tridiagonal systems that Dask has cut into pieces, solved where the pieces lie.

Each piece solves for its own right-hand side, g, and for the influence of the unknown on either
side of it, the spikes v and w, so that x = g - v x[-1] - w x[m] (Polizzi and Sameh, Parallel
Computing 32, 2006). The first and last of those rows are all that travels: together they make a
small pentadiagonal system. A piece that is singular, or whose spikes are large enough to
amplify errors, is condensed by rotations instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from multigpu.backend.protocol import Array, Backend, Breakdown
from multigpu.backend.reducing import all_true, along, any_true, first_true, unravel
from multigpu.batched import orthogonal
from multigpu.batched.band_block import (
    Options,
    placed,
    singular,
    singular_tolerance,
    solve_on_device,
)
from multigpu.batched.lazy import chunked_like
from multigpu.runtime.cluster.plugin import run_task
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import spans
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.execution.plan import Chunks, grid
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Work, named, task_name

_LARGEST_SPIKES = 4
"""Of |v| + |w|. The residual grows in proportion; a dominant matrix stays below 1."""


@dataclass
class _Arrays(DevicePayload):
    by_name: dict[str, Array]

    def arrays(self) -> Iterable[Array]:
        return self.by_name.values()


def in_pieces(operands: Sequence[Array], chunks: Chunks, axis: int) -> list[Array]:
    """Return (dl, d, du, b) as Dask arrays, with a chunk for each of these or one for all."""
    executor, aligned = executor_of(*operands), []
    for k, x in enumerate(operands):
        own = list(chunks[axis])
        if 1 < x.shape[axis] < sum(own):  # It lacks the entry that points outside.
            own[-1 if k else 0] -= 1
        aligned.append(chunked_like(executor, x, (*chunks[:axis], tuple(own), *chunks[axis + 1 :])))
    return aligned


def solve_in_pieces(operands: Sequence[Array], chunks: Chunks, options: Options) -> Array:
    """Lazily, for (dl, d, du, b) whose solution has these chunks."""
    import dask.array as da

    executor, axis = executor_of(*operands), options.axis
    pieces, n = chunks[axis], sum(chunks[axis])
    aligned = in_pieces(operands, chunks, axis)
    token, edges = tokenize(*aligned, chunks, options), [spans(sizes) for sizes in chunks]
    graph: dict[object, Task] = {}

    def add(function: Any, place: tuple[int, ...], *args: object, work: Work = NO_WORK) -> TaskRef:
        key = f"solve_tridiagonal_{task_name(function)}-{token}", *place
        graph[key] = Task(key, run_task, Label.lazy("solve_tridiagonal"), work, function, *args)
        return TaskRef(key)

    for line in grid((*chunks[:axis], (n,), *chunks[axis + 1 :])):
        places = [(*line[:axis], j, *line[axis + 1 :]) for j in range(len(pieces))]
        solved = []
        for j, place in enumerate(places):
            blocks = [
                TaskRef((x.name, *np.minimum(place, np.subtract(x.numblocks, 1)).tolist()))
                for x in aligned
            ]
            coupled = options.periodic or j > 0, options.periodic or j < len(pieces) - 1
            entries = math.prod(sizes[i] for sizes, i in zip(chunks, place, strict=True))
            work = Work(flops=entries * 12, bytes=entries * 5 * options.dtype.itemsize)
            solved.append(add(solve_piece, place, options, n, coupled, *blocks, work=work))
        ties = List(*(add(_tie, place, piece) for place, piece in zip(places, solved, strict=True)))
        origin = tuple(along[i].start for along, i in zip(edges, line, strict=True))
        joined = add(_join, line, options, pieces, origin, ties)
        for j, (place, piece) in enumerate(zip(places, solved, strict=True)):
            add(finish_piece, place, axis, piece, add(ends_of, place, joined, j))

    name = f"solve_tridiagonal_finish-{token}"
    layers = HighLevelGraph.from_collections(name, graph, dependencies=aligned)
    return da.Array(layers, name, chunks, meta=executor.meta(len(chunks), options.dtype))


@named("piece")
def solve_piece(
    backend: Backend, options: Options, n: int, coupled: tuple[bool, bool], *operands: Array
) -> _Arrays:
    xp, axis = backend.xp, options.axis
    *diagonals, b = placed(backend, operands, options.dtype)
    g, _ = solve_on_device(backend, diagonals, b, axis)
    m = g.shape[axis]

    def last_axis(x: Array) -> Array:
        return xp.moveaxis(x, axis, -1)

    def spike(side: int) -> Array:
        """It has the matrices' shape, so a matrix that systems share has one."""
        outer = diagonals[2 * side]
        sizes = outer.shape if coupled[side] else [1] * g.ndim
        coupling = xp.zeros([m if i == axis else size for i, size in enumerate(sizes)], g.dtype)
        if not coupled[side]:
            return last_axis(coupling)
        last_axis(coupling)[..., -side] = last_axis(outer)[..., -side]
        return last_axis(solve_on_device(backend, diagonals, coupling, axis)[0])

    with np.errstate(all="ignore"):
        g, v, w = last_axis(g), spike(0), spike(1)
        tie = xp.zeros((2, 5, *g.shape[:-1]), g.dtype)
        for row, end in enumerate((0, -1)):
            tie[row, 0], tie[row, 1 + row] = v[..., end], 1
            tie[row, 3], tie[row, 4] = w[..., end], g[..., end]
        arrays = {"g": g, "v": v, "w": w, "tie": tie, "vanished": xp.full(g.shape[:-1], -1)}

        if not all_true(small := xp.abs(v) + xp.abs(w) <= _LARGEST_SPIKES):
            safe = along("all", small, -1)
            unsafe = xp.flatnonzero(~xp.broadcast_to(safe, g.shape[:-1]))
            rows = _rows_of(xp, [last_axis(x) for x in (*diagonals, b)], g.shape, unsafe, coupled)
            condensed = orthogonal.condense(xp, rows, singular_tolerance(n, g.dtype))
            tie.reshape(2, 5, -1)[:, :, unsafe] = condensed.tie
            arrays["vanished"].reshape(-1)[unsafe] = condensed.vanished
            arrays.update(unsafe=unsafe, rows=rows)
    return _Arrays(arrays)


def _rows_of(
    xp: Any,
    operands: list[Array],
    shape: tuple[int, ...],
    chosen: Array,
    coupled: tuple[bool, bool],
) -> Array:
    """(4, m, systems) for the systems with these flat indices, with zeros at uncoupled ends."""
    batch, m = (1, *shape[:-1]), shape[-1]
    index = unravel(chosen, batch)
    rows = xp.zeros((4, m, len(chosen)), operands[0].dtype)
    for k, x in enumerate(operands):
        length = m if x.shape[-1] == 1 else x.shape[-1]
        part = slice(m - length, m) if k == 0 else slice(length)
        rows[k, part] = xp.broadcast_to(x, (*batch, length))[index].T
    for side in (0, 1):
        if not coupled[side]:
            rows[2 * side, -side] = 0
    return rows


@named("tie")
def _tie(backend: Backend, piece: _Arrays) -> _Arrays:
    return _Arrays({name: piece.by_name[name] for name in ("tie", "vanished")})


@named("join")
def _join(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    parts: list[_Arrays],
) -> _Arrays:
    stacked = (backend.xp.stack([part.by_name[k] for part in parts]) for k in ("tie", "vanished"))
    return join_ties(backend, options, pieces, origin, *stacked)


def join_ties(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    ties: Array,
    vanished: Array,
) -> _Arrays:
    """The first and the last unknown of each piece in turn, along axis 0."""
    xp, n, rows = backend.xp, sum(pieces), spans(pieces)
    batch = ties.shape[3:]
    system = xp.zeros((6, 2 * len(pieces), *batch), options.dtype)
    system[1:, 0::2] = xp.moveaxis(ties[:, 0], 0, 1)
    system[:4, 1::2], system[5, 1::2] = xp.moveaxis(ties[:, 1, :4], 0, 1), ties[:, 1, 4]

    # The ties carry the rounding errors of whole pieces.
    tolerance = singular_tolerance(n, options.dtype)
    x, breakdown = solve_on_device(
        backend, list(system[:5]), system[5], 0, periodic=options.periodic, tolerance=tolerance
    )
    found = []
    if breakdown:
        piece = rows[breakdown.pivot // 2]
        found.append(
            Breakdown(breakdown.system, (piece.start, piece.stop - 1)[breakdown.pivot % 2])
        )
    within = along("any", vanished >= 0, 0)
    if any_true(within):
        within = within & along("all", xp.isfinite(ties).reshape(-1, *batch), 0)
    if (first := first_true(within)) is not None:
        pivots = vanished.reshape(len(pieces), -1)[:, first]
        j = int((pivots >= 0).argmax())
        found.append(Breakdown(first, rows[j].start + int(pivots[j])))
        x = xp.where(within, np.nan, x)
    if found and options.raises:
        axis = options.axis
        raise singular(min(found), (*batch[:axis], n, *batch[axis:]), axis, origin)
    return _Arrays({"x": x})


@named("ends")
def ends_of(backend: Backend, joined: _Arrays, j: int) -> _Arrays:
    x = joined.by_name["x"]
    return _Arrays({"ends": backend.xp.stack([x[(2 * j + k) % len(x)] for k in range(-1, 3)])})


@named("finish")
def finish_piece(backend: Backend, axis: int, piece: _Arrays, around: _Arrays) -> Array:
    xp, arrays, ends = backend.xp, piece.by_name, around.by_name["ends"]
    # In the solution's own axes, so that it keeps g's order in memory.
    g, v, w, before, after = (
        xp.moveaxis(x, -1, axis)
        for x in (arrays["g"], arrays["v"], arrays["w"], ends[0, ..., None], ends[3, ..., None])
    )
    with np.errstate(all="ignore"):
        x = g - v * before
        x -= w * after
        if (unsafe := arrays.get("unsafe")) is not None:
            levels = orthogonal.condense(xp, arrays["rows"], 0).levels
            lines = xp.moveaxis(x, axis, -1)[None]
            solved = orthogonal.expand(xp, levels, ends.reshape(4, -1)[:, unsafe])
            lines[unravel(unsafe, lines.shape[:-1])] = solved.T
    return x
