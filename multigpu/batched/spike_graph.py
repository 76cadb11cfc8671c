"""The task graph of a tridiagonal solve whose systems Dask has cut into pieces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from multigpu.backend.protocol import Array, Backend
from multigpu.batched import spike, spike_check
from multigpu.batched.band_block import Options
from multigpu.batched.lazy import chunked_like
from multigpu.batched.spike import Arrays
from multigpu.runtime.cluster.plugin import run_task
from multigpu.runtime.data.regions import spans
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.execution.plan import Chunks, grid
from multigpu.runtime.monitoring.telemetry import NO_WORK, Label, Work, named, task_name

_DOMINANCE = 1.001
"""A diagonal this much larger than its neighbours keeps the condition below about 2000."""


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
    checked = not _is_plainly_dominant(*operands[:3])
    steps = spike_check if checked else spike

    def add(function: Any, place: tuple[int, ...], *args: object, work: Work = NO_WORK) -> TaskRef:
        key = f"solve_tridiagonal_{task_name(function)}-{token}", *place
        graph[key] = Task(key, run_task, Label.lazy("solve_tridiagonal"), work, function, *args)
        return TaskRef(key)

    for line in grid((*chunks[:axis], (n,), *chunks[axis + 1 :])):
        places = [(*line[:axis], j, *line[axis + 1 :]) for j in range(len(pieces))]
        origin = tuple(along[i].start for along, i in zip(edges, line, strict=True))
        solved, given = [], []
        for j, place in enumerate(places):
            blocks = [
                TaskRef((x.name, *np.minimum(place, np.subtract(x.numblocks, 1)).tolist()))
                for x in aligned
            ]
            coupled = options.periodic or j > 0, options.periodic or j < len(pieces) - 1
            entries = math.prod(sizes[i] for sizes, i in zip(chunks, place, strict=True))
            work = Work(flops=entries * 12, bytes=entries * 5 * options.dtype.itemsize)
            solved.append(add(steps.solve_piece, place, options, n, coupled, *blocks, work=work))
            given.append((coupled, blocks[:3]))
        ties = List(
            *(add(_tie, at, steps.TO_JOIN, x) for at, x in zip(places, solved, strict=True))
        )
        joined, finished = add(_join, line, options, pieces, origin, checked, ties), []
        ends = [add(spike.ends_of, place, joined, j) for j, place in enumerate(places)]
        if not checked:
            for place, piece, around in zip(places, solved, ends, strict=True):
                add(_finish, place, axis, piece, around)
            continue
        for j, (place, (coupled, blocks)) in enumerate(zip(places, given, strict=True)):
            arguments = options, n, j, coupled, solved[j], ends[j]
            finished.append(add(spike_check.finish_piece, place, *arguments, *blocks))
        probes = List(*map(partial(add, _probes), places, finished))
        verdict = add(_judge, line, options, pieces, origin, joined, probes)
        for place, piece in zip(places, finished, strict=True):
            add(spike_check.result_of, place, axis, piece, verdict)

    name = f"solve_tridiagonal_{task_name(spike_check.result_of if checked else _finish)}-{token}"
    layers = HighLevelGraph.from_collections(name, graph, dependencies=aligned)
    return da.Array(layers, name, chunks, meta=executor.meta(len(chunks), options.dtype))


def _is_plainly_dominant(dl: Array, d: Array, du: Array) -> bool:
    """Whether the caller's own arrays show that no system needs the tasks that judge it."""
    if not all(isinstance(x, np.ndarray) and x.size for x in (dl, d, du)):
        return False
    below, on, above = (np.abs(x * 1.0) for x in (dl, d, du))
    return float(on.min()) > _DOMINANCE * (float(below.max()) + float(above.max()))


@named("finish")
def _finish(backend: Backend, axis: int, piece: Arrays, around: Arrays) -> Array:
    return spike.expand_piece(backend, axis, piece, around.by_name["x"])


@named("tie")
def _tie(backend: Backend, names: Sequence[str], piece: Arrays) -> Arrays:
    return Arrays({name: piece.by_name[name] for name in names})


@named("probes")
def _probes(backend: Backend, finished: Arrays) -> Arrays:
    return Arrays({name: x for name, x in finished.by_name.items() if name != "x"})


def _stacked(backend: Backend, parts: list[Arrays], names: Sequence[str]) -> list[Array]:
    return [backend.xp.stack([part.by_name[name] for part in parts]) for name in names]


@named("join")
def _join(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    checked: bool,
    parts: list[Arrays],
) -> Arrays:
    steps = spike_check if checked else spike
    stacked = _stacked(backend, parts, steps.TO_JOIN)
    return steps.join_ties(backend, options, pieces, origin, *stacked)


@named("judge")
def _judge(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    joined: Arrays,
    parts: list[Arrays],
) -> Arrays:
    if "suspects" not in joined.by_name:
        return Arrays({})
    stacked = _stacked(backend, parts, spike_check.TO_JUDGE)
    return spike_check.judge(backend, options, pieces, origin, joined, *stacked)
