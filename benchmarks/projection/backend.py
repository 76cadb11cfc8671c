"""A `Backend` that computes nothing, and records what a GPU would be given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from benchmarks.projection.pivots import Pivots
from benchmarks.projection.shadows import Namespace, Shadow
from benchmarks.projection.times import Times
from benchmarks.projection.trace import Point, Trace
from multigpu.backend.protocol import Array, DType, Event, StreamName, Trans

_MOST_ROWS = 1 / 2
"""Moving more than this share of a matrix's rows uses whole cache lines, so it is timed apart."""
_RUN = 64
"""Rows that begin and end with runs of this length are taken to move as fast as in a copy."""


class _Handle(NamedTuple):
    trace: Trace
    point: Point

    def synchronize(self) -> None:
        self.trace.add("wait", after=self.point)


class RecordingBackend:
    """`block` selects the products beside which the copies were timed."""

    name = "cuda"

    def __init__(self, trace: Trace, times: Times, pivots: Pivots, block: int) -> None:
        self.trace, self.xp = trace, Namespace(self)
        self._times, self._pivots, self._block = times, pivots, block

    def charge(self, call: str) -> None:
        self.trace.spend(self._times.calls[call])

    def _launch(self, name: str, width: int, entries: int) -> None:
        if entries and width:
            kernel = self._times.kernel(name, width, entries / width)
            self.trace.spend(kernel.host)
            self.trace.add("kernel", name, kernel)

    def _finish(self) -> None:
        self.trace.add("wait", after=self.trace.point())

    # Memory

    def asarray(self, x: Array) -> Shadow:
        if isinstance(x, Shadow):
            return x
        self._launch("upload", self._block, x.size)
        shadow = Shadow.of(self, x.shape, x.dtype)
        if x.ndim == 1 and x.dtype.kind == "i" and len(x) > _RUN:
            shadow.in_runs = x[_RUN] - x[0] == _RUN == x[-1] - x[-1 - _RUN]
        return shadow

    def download(self, x: Shadow) -> None:
        self._finish()
        self.trace.spend(self._times.calls["download"] + x.nbytes * self._times.calls["byte"])

    def empty(self, rows: int, columns: int, dtype: DType) -> Shadow:
        return self.xp.empty((rows, columns), dtype)

    packed = empty

    def zero(self, a: Shadow) -> None:
        self._launch("copy", self._block, a.size // 2)

    def copy(self, a: Shadow, *, out: Shadow, **options: Any) -> None:
        self._launch("copy", self._block, out.size)

    def add(self, a: Shadow, *, out: Shadow, **options: Any) -> None:
        self._launch("copy", self._block, out.size * 3 // 2)

    def take_rows(self, a: Shadow, rows: Shadow, *, out: Shadow) -> None:
        self._move_rows("take_rows", a, rows)

    def put_rows(self, a: Shadow, rows: Shadow, *, out: Shadow) -> None:
        self._move_rows("put_rows", out, rows)

    def _move_rows(self, name: str, matrix: Shadow, rows: Shadow) -> None:
        name += ", all" * (len(rows) > _MOST_ROWS * len(matrix))
        self._launch("copy" if rows.in_runs else name, self._block, len(rows) * matrix.shape[1])

    # Ordering

    @contextmanager
    def stream(
        self, name: StreamName, *, after: Iterable[Event] = (), keep: list[object] | None = None
    ) -> Iterator[Event]:
        self.charge("stream")
        trace, end = self.trace, Event()
        outer, point, trace.stream = trace.stream, trace.point(), name
        trace.follow(point)
        try:
            for event in after:
                self.wait_for(event)
            yield end
            end.handle = _Handle(trace, trace.point())
        finally:
            trace.stream = outer

    def record(self) -> Event:
        self.charge("record")
        return Event(_Handle(self.trace, self.trace.point()))

    def wait_for(self, event: Event) -> None:
        if event.handle is not None:
            self.charge("wait_for")
            self.trace.follow(event.handle.point)

    def synchronize(self) -> None:
        for point in self.trace.points.values():
            self.trace.add("wait", after=point)

    def timer(self) -> AbstractContextManager[None]:
        self.charge("timer")
        return nullcontext()

    # BLAS and LAPACK

    def gemm(
        self,
        alpha: int,
        a: Shadow,
        b: Shadow,
        beta: int,
        out: Shadow,
        *,
        trans_a: Trans = "N",
        trans_b: Trans = "N",
    ) -> None:
        name = "gemm" if (trans_a, trans_b) == ("N", "N") else "gemm, transposed"
        self._launch(name, a.shape[trans_a == "N"], out.size)

    def herk(self, alpha: int, a: Shadow, beta: int, out: Shadow) -> None:
        self._launch("herk", a.shape[1], out.size)

    def trsm(self, a: Shadow, b: Shadow, *, right: bool = False, **options: Any) -> None:
        self._launch("trsm, right" if right else "trsm", len(a), b.size)

    def potrf(self, a: Shadow) -> Callable[[], None]:
        self._launch("potrf", len(a), a.size)
        return partial(self.download, a[:1, :1])

    def getrf(self, a: Shadow) -> Array:
        self._launch("getrf", a.shape[1], a.size)
        self._finish()
        return self._pivots.of_panel(*a.shape)
