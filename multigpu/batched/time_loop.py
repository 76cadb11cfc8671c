"""A time loop as one task on each worker, so that it pays Dask's scheduler once."""

from __future__ import annotations

import math
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import backend_of
from multigpu.batched.slab import Slab, current_slab
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import (
    Pieces,
    assemble,
    bring,
    even_sizes,
    holders_of,
    shape_of,
    spans,
)
from multigpu.runtime.execution.executor import Executor, executor_of
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.activity import current
from multigpu.runtime.monitoring.telemetry import named
from multigpu.runtime.monitoring.warning import held_back, warn

_NOTE = "mg.iterate was in step "
_THINNEST = 3
"""A thinner slab could leave its neighbour as long as a whole off-diagonal."""


def iterate(step: Callable[..., Any], state: Any, *fields: Any, steps: int) -> Any:
    """Repeat ``state = step(state, *fields)``, and return the last state.

    On NumPy and CuPy arrays this is a plain loop. If any array is Dask's, the whole loop runs at
    once as one task on each worker, and `step` gets that worker's slabs, cut along axis 0, as
    NumPy or CuPy arrays. It may then use elementwise arithmetic, the functions of stacks, and the
    band solves and products along any axis. Those alone reach the other slabs: a sum, a shift or a
    transpose that involves axis 0 sees only the worker's own rows.

    Parameters
    ----------
    step
        It returns a state of the shape that it was given, and may overwrite that one.
    state
        An array, or a tuple of arrays that are equally long along axis 0. It is left as it is.
    fields
        Arrays of that length are cut as the state is. Anything else reaches `step` whole.
    steps
        How many times `step` is called.

    Raises
    ------
    Exception
        Whatever `step` raises, with a note of the step's number, counted from 0.

    Examples
    --------
    >>> import multigpu as mg
    >>> def decay(u, rate):
    ...     return mg.solve_tridiagonal(0, 1 + rate, 0, u, axis=0)
    >>> mg.iterate(decay, [8, 16], 1.0, steps=3)
    array([1., 2.])
    """
    if not callable(step):
        raise TypeError(f"step must be a function of the state and the fields, not {step!r}")
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or operator.index(steps) < 0:
        raise ValueError(f"steps must be an integer that is not negative, not {steps!r}")
    parts = [as_operand(x, "state") for x in (state if isinstance(state, tuple) else [state])]
    arrays = {
        i: as_operand(x, "a field") for i, x in enumerate(fields) if hasattr(x, "shape") and x.shape
    }
    if not parts:
        raise ValueError("state must be an array or a tuple of arrays, not an empty tuple")
    others = [None if i in arrays else x for i, x in enumerate(fields)]
    loop = _Loop(
        step, operator.index(steps), isinstance(state, tuple), len(parts), others, list(arrays)
    )
    operands = [*parts, *arrays.values()]

    executor = executor_of(*operands)
    if executor.as_dask:
        return loop.packed(_on_workers(executor, loop, operands))
    backend = backend_of(*operands)
    with backend.task():
        state, own = loop.arguments(
            [
                backend.asarray(x).copy() if i < len(parts) else backend.asarray(x)
                for i, x in enumerate(operands)
            ]
        )
        for number in range(loop.steps):
            with _in_step(number):
                state = step(state, *own)
    return state


@dataclass
class _Loop:
    """The operands are the `count` parts of the state, and then the fields at these `places`."""

    step: Callable[..., Any]
    steps: int
    is_tuple: bool
    count: int
    fields: list[Any]
    places: list[int]

    def packed(self, parts: Sequence[Array]) -> Any:
        return tuple(parts) if self.is_tuple else parts[0]

    def arguments(self, operands: Sequence[Array]) -> tuple[Any, list[Any]]:
        arrays = dict(zip(self.places, operands[self.count :], strict=True))
        fields = [arrays.get(i, x) for i, x in enumerate(self.fields)]
        return self.packed(operands[: self.count]), fields


@contextmanager
def _in_step(number: int, slab: Slab | None = None) -> Iterator[None]:
    """On a worker the note has the traceback too, since a peer may be the first to report it."""
    try:
        yield
    except Exception as error:
        if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            note = f"{_NOTE}{number}"
            if slab:
                frames = "".join(traceback.format_tb(error.__traceback__)[2:]).rstrip()
                note += f", on rows {slab.rows.start} to {slab.rows.stop - 1}\n{frames}"
            error.add_note(note.rstrip())
        raise


@dataclass
class _Finished(DevicePayload):
    parts: list[Array]
    warnings: dict[type[Warning], str]

    def arrays(self) -> Iterable[Array]:
        return self.parts


def _on_workers(executor: Executor, loop: _Loop, operands: list[Array]) -> list[Array]:
    parts = operands[: loop.count]
    if len({x.shape[:1] for x in parts}) > 1 or not parts[0].ndim or not len(parts[0]):
        raise ValueError(
            "the state's arrays must have the same number of rows, and at least one, to be cut "
            f"along axis 0, but their shapes are {', '.join(str(x.shape) for x in parts)}"
        )
    n, flops = len(parts[0]), loop.steps * sum(x.size for x in parts)

    def build(plan: Plan) -> list[Array]:
        sizes = even_sizes(n, min(len(plan.workers), max(n // _THINNEST, 1)))
        sources = [plan.source(x) for x in operands]
        regions = [
            [
                (rows if len(x) == n else slice(0, len(x)), *(slice(0, m) for m in x.shape[1:]))
                for x in operands
            ]
            for rows in spans(sizes)
        ]
        workers = [next(iter(holders_of(sources[0], own[0])), "") for own in regions]
        if len(set(workers) & set(plan.workers)) < len(sizes):
            workers = list(plan.workers[: len(sizes)])
        args, needs = {}, {}
        for worker, own in zip(workers, regions, strict=True):
            kinds = [(shape_of(region), x.dtype) for region, x in zip(own, operands, strict=True)]
            pieces = [
                plan.inline(list, bring(plan, *pair, to=worker))
                for pair in zip(sources, own, strict=True)
            ]
            args[worker] = loop, sizes, kinds, pieces
            needs[worker] = sum(
                math.prod(shape) * dtype.itemsize for shape, dtype in (*kinds, *kinds[: loop.count])
            )
        plan.reserve(needs)

        ranks = list(zip(plan.loop(_run, args), workers, strict=True))
        summaries = [
            plan.call(_summary, outcome, on=worker, work=None) for outcome, worker in ranks
        ]
        grids, handles = [(sizes, *zip(x.shape[1:])) for x in parts], []
        for k, chunks in enumerate(grids):
            slabs = [
                plan.call(_part, outcome, k, on=worker, work=None) for outcome, worker in ranks
            ]
            handles += plan.as_chunks(slabs, chunks)
        stored = plan.finish([*summaries, *handles])
        dtypes, warnings = zip(*plan.fetch(stored[: len(ranks)]), strict=True)
        if operation := current.get():
            operation.planned += flops
        if any(own != dtypes[0] for own in dtypes):
            raise TypeError(
                f"step must give the same dtypes on every slab, but gave {list(dtypes)}"
            )
        for category, message in {k: v for own in warnings[::-1] for k, v in own.items()}.items():
            warn(message, category)
        return [
            executor.array(stored[k * len(ranks) : (k + 1) * len(ranks)], chunks, dtype)
            for k, (chunks, dtype) in enumerate(zip(grids, dtypes[0], strict=True), start=1)
        ]

    return executor.run("iterate", build, flops)


@named("iterate")
def _run(
    backend: Backend,
    communicator: Communicator,
    loop: _Loop,
    sizes: tuple[int, ...],
    kinds: list[tuple[tuple[int, ...], DType]],
    pieces: list[list[Pieces]],
) -> _Finished:
    """The slabs are copies, since a step may overwrite them and the run may start again."""
    slab, shapes = Slab(backend, communicator, sizes), [shape for shape, _ in kinds[: loop.count]]
    state, fields = loop.arguments(
        [assemble(backend, some, *kind, False) for some, kind in zip(pieces, kinds, strict=True)]
    )
    token, before, entries = (
        current_slab.set(slab if len(sizes) > 1 else None),
        backend.record(),
        sum(map(math.prod, shapes)),
    )
    try:
        with held_back() as warnings:
            for number in range(loop.steps):
                with _in_step(number, slab):
                    state = loop.step(state, *fields)
                    _check_state(loop, state, shapes)
                # The host stays within a step of the device, so that progress and Cancel are true.
                before.wait()
                before = backend.record()
                communicator.progress.report(entries)
    finally:
        current_slab.reset(token)
    return _Finished([backend.asarray(x) for x in (state if loop.is_tuple else [state])], warnings)


def _check_state(loop: _Loop, state: Any, shapes: list[tuple[int, ...]]) -> None:
    parts = state if isinstance(state, tuple | list) else [state]
    found = [getattr(x, "shape", type(x).__name__) for x in parts]
    if found != shapes or loop.is_tuple != (parts is state):
        raise ValueError(
            f"step must return a state like the slab that it was given, {loop.packed(shapes)}, "
            f"not {tuple(found) if parts is state else found[0]}"
        )


@named("take")
def _summary(backend: Backend, outcome: _Finished) -> tuple[list[DType], dict[type[Warning], str]]:
    return [x.dtype for x in outcome.parts], outcome.warnings


@named("take")
def _part(backend: Backend, outcome: _Finished, k: int) -> Array:
    return outcome.parts[k]
