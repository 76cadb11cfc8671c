"""The values that a factorization passes from task to task."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType, Event
from multigpu.errors import WorkerLostError
from multigpu.runtime.data.payload import DevicePayload


def check_stamp(found: int | None, expected: int) -> None:
    """Updates are in place, so a task that Dask runs twice or out of turn must not go ahead."""
    if found != expected:
        raise WorkerLostError(
            "part of this work was run twice, as happens when a worker is lost, and was refused; "
            "run the operation again"
        )


def copied(backend: Backend, a: Array, dtype: DType | None = None, band: Band = WHOLE) -> Array:
    """A column-major copy of `band`, with zeros elsewhere."""
    out = backend.empty(len(a), a.shape[1], dtype or a.dtype)
    backend.copy(a, out=out, band=band)
    return out


def conjugated(backend: Backend, a: Array) -> Array:
    """A column-major copy of the conjugate."""
    out = copied(backend, a)
    conjugate_in_place(backend, out)
    return out


def conjugate_in_place(backend: Backend, a: Array) -> None:
    if a.dtype.kind == "c":
        rows = a.T  # CuPy's threads run along the last axis
        backend.xp.conjugate(rows, out=rows)


@dataclass(eq=False)
class Column(DevicePayload):
    """A block column. `start` and `top` are the global column and row of ``data[0, 0]``."""

    start: int
    top: int
    data: Array
    norm: float = 0
    """The largest 1-norm among its columns, before any update."""
    step: int = 0
    """How many panels have been applied to it."""
    ready: Event = field(default_factory=Event)
    swaps: Array = None
    """Its own row swaps, counted from row `start`. Earlier columns never receive them."""
    zero_pivot: int | None = None
    extra: Array = None
    """What else its method keeps with it."""

    @property
    def stop(self) -> int:
        return self.start + self.data.shape[1]

    def rows(self, start: int, stop: int | None = None) -> Array:
        if start == self.top and (stop is None or stop - start >= len(self.data)):
            return self.data
        return self.data[start - self.top : None if stop is None else stop - self.top]

    @property
    def above(self) -> Array:
        return self.rows(self.top, self.start)

    @property
    def diagonal(self) -> Array:
        return self.rows(self.start, self.stop)

    @property
    def below(self) -> Array:
        return self.rows(self.stop)

    def arrays(self) -> Iterable[Array]:
        return [x for x in (self.data, self.swaps, self.extra) if x is not None]

    def converted(self, backend: Backend, dtype: DType) -> Column:
        if self.data.dtype == dtype:
            return self
        extra = None if self.extra is None else copied(backend, self.extra, dtype)
        return replace(self, data=copied(backend, self.data, dtype), extra=extra)


@dataclass(eq=False)
class Panel(DevicePayload):
    """A column on its way to the updates, which need only its rows from `top` to `bottom`."""

    column: Column
    top: int
    bottom: int | None = None

    def arrays(self) -> Iterable[Array]:
        return self.column.arrays()

    def outgoing(self) -> Panel:
        data = self.column.rows(self.top, self.bottom)
        return replace(self, column=replace(self.column, top=self.top, data=data))


@dataclass(eq=False)
class Shard(DevicePayload):
    """Columns of one worker, by index. A task takes its columns out, so each has one writer."""

    shrinks = True
    columns: dict[int, Column]
    backlog: list[list[Event]] = field(default_factory=list)
    """The ends of the latest updates, which may still be queued."""

    def take(self, index: int, step: int) -> Column:
        column = self.columns.pop(index, None)
        check_stamp(column.step if column else None, step)
        assert column is not None
        return column

    def take_finished(self, index: int, step: int) -> Array:
        """Its entries, once the device has made the last update."""
        column = self.take(index, step)
        column.ready.wait()
        return column.data

    def arrays(self) -> Iterable[Array]:
        return [column.data for column in list(self.columns.values())]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Shard, (dict(self.columns),)  # a task may be emptying it while Dask spills it
