"""Timing a kernel on the GPU: alone, on two streams, and on the urgent stream beside products."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from benchmarks.harness import wait_for_gpu
from benchmarks.projection.stand_in import noise
from benchmarks.projection.times import Kernel
from multigpu.backend.protocol import Backend, Event, StreamName

Call = Callable[[], Any]

_PRODUCT_FLOPS = 2**37
_BRIEF_SECONDS, _BRIEF_CALLS = 0.008, 20
_MOST_CALLS = 400
"""More might fill the driver's queue, and so hold up the host."""
_LEAD = 4
"""So many products run before the kernel does, and show how long one takes undisturbed."""


def _mark() -> Any:
    return cupy.cuda.get_current_stream().record(cupy.cuda.Event())


def _between(start: Any, end: Any) -> float:
    return cupy.cuda.get_elapsed_time(start, end) / 1000


class Bench:
    """Its products are those of an update with this `block`. They also keep the GPU under load."""

    def __init__(self, backend: Backend, block: int) -> None:
        self._backend, rows = backend, _PRODUCT_FLOPS // (2 * block**2)
        self._operands = noise(rows, block), noise(block, block), noise(rows, block)
        for stream in ("panel", "update 2", "update 1"):  # Each stream makes its own handle.
            self._products(1, stream)
        wait_for_gpu()
        marks = self._products(40)
        wait_for_gpu()
        self._period = _between(marks[0], marks[-1]) / (len(marks) - 1)

    def time(self, make: Callable[[], Call], *, waits: bool = False, load: float = 0) -> Kernel:
        """`make` prepares one call, and `waits` says that the host waits for it.

        With `load`, the calls go on for so many seconds.
        """
        self._once(make())
        estimate = self._once(make())

        def calls(seconds: float, most: int) -> list[Call]:
            pairs = min(most // 2, math.ceil(seconds / estimate / 2))
            made = [make() for _ in range(1 if waits and estimate > seconds else 2 * pairs)]
            wait_for_gpu()
            return made

        brief = _BRIEF_SECONDS, _BRIEF_CALLS
        length = (load, _MOST_CALLS) if load else brief
        paired = 0 if waits else self._queued(calls(*length), ["update 1", "update 2"], waits)[0]
        alone, host = self._queued(calls(*length), ["panel"], waits)
        for slowdown in (4 if waits else 2.5, 16):
            beside, cost, covered = self._beside(calls(*brief), slowdown * alone, waits)
            if covered:
                break
        else:
            print("The next kernel outlasted the products beside it.", flush=True)
        return Kernel(alone, paired or alone, beside, cost, 0 if waits else host)

    def _products(self, count: int, stream: StreamName = "update 1") -> list[Any]:
        (a, b, out), marks = self._operands, []
        with self._backend.stream(stream):
            for _ in range(count):
                self._backend.gemm(-1, a, b, 1, out)
                marks.append(_mark())
        return marks

    def _once(self, call: Call) -> float:
        wait_for_gpu()
        start = time.perf_counter()
        with self._backend.stream("panel"):
            call()
        wait_for_gpu()
        return time.perf_counter() - start

    def _queued(
        self, calls: Sequence[Call], streams: Sequence[StreamName], waits: bool
    ) -> tuple[float, float]:
        """Return a call's time on the device and on the host, which queues it behind products."""
        gate, ends, host = self._products(2)[-1], [], 0.0
        if waits:
            gate.synchronize()
        for i, stream in enumerate(streams):
            with self._backend.stream(stream, after=[Event(gate)]):
                start = time.perf_counter()
                for call in calls[i :: len(streams)]:
                    call()
                host += time.perf_counter() - start
                ends.append(_mark())
        wait_for_gpu()
        return max(_between(gate, end) for end in ends) / len(calls), host / len(calls)

    def _beside(self, calls: Sequence[Call], room: float, waits: bool) -> tuple[float, float, bool]:
        """Return a call's time, the products' delay, and whether they lasted to the end."""
        count = min(_MOST_CALLS, 3 + math.ceil(room * len(calls) / self._period))
        marks = self._products(_LEAD + count)
        gate = marks[_LEAD - 1]
        if waits:
            gate.synchronize()
        with self._backend.stream("panel", after=[Event(gate)]):
            start = _mark()
            for call in calls:
                call()
            end = _mark()
        wait_for_gpu()
        period, over = _between(marks[0], gate) / (_LEAD - 1), _between(gate, end)
        ends = [_between(gate, mark) for mark in marks[_LEAD:]]
        done = next((i for i, seconds in enumerate(ends) if seconds >= over), count - 1)
        seconds = _between(start, end)
        delay = min(seconds, max(0, ends[done] - (done + 1) * period))
        return seconds / len(calls), delay / len(calls), ends[-1] >= over
