"""What the monitor knows: the workers' recent past, and how far each operation has come."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from multigpu.runtime.monitoring.activity import Operation
from multigpu.runtime.monitoring.metrics import flops_done
from multigpu.runtime.monitoring.telemetry import Curve, Drawing

SAMPLES, HEARTBEAT_SECONDS = 60, 0.5
_SMOOTHING = 3
"""Tasks end in lumps, so a rate is taken over this many heartbeats."""
_SILENT_SECONDS = 5
_EVENTS, _ENDED = 4, 4
_UNHAPPY = "failed", "cancelled"
_BRIEF_SECONDS = 1
"""An operation that only moves data is listed if it takes longer."""
_LAZY_SECONDS = 3

Metrics = dict[str, dict[str, Any]]


@dataclass
class Worker:
    address: str
    number: int
    """Its own for as long as its name is, to choose its colour by."""
    samples: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    trouble: str = ""

    @property
    def now(self) -> dict[str, Any]:
        return self.samples[-1]

    def rates(self, total: str) -> list[float]:
        samples = list(self.samples)
        pairs = ((samples[max(0, i - _SMOOTHING)], new) for i, new in enumerate(samples) if i)
        return [(new[total] - old[total]) / (new["time"] - old["time"]) for old, new in pairs]

    def rate(self, total: str) -> float:
        return 0 if self.trouble else (self.rates(total) or [0])[-1]


class Progress(NamedTuple):
    name: str
    state: str
    seconds: float
    done: float
    total: float
    error: str = ""

    @property
    def share(self) -> float | None:
        """None if there is no arithmetic to measure it by."""
        return 1 if self.state == "done" else self.done / self.total if self.total else None

    @property
    def left(self) -> float | None:
        running = self.state == "running" and 0 < self.done < self.total
        return self.seconds * (self.total / self.done - 1) if running else None


@dataclass
class _LazyJob:
    """Nobody announces lazy work, so it is listed for as long as its flops keep rising."""

    flops: float
    earlier: float = 0
    """Those from before the latest pause."""
    started: float = 0
    changed: float = -math.inf

    def observe(self, flops: float, now: float) -> None:
        if flops == self.flops:
            return
        if now - self.changed > _LAZY_SECONDS or flops < self.flops:
            self.earlier, self.started = min(flops, self.flops), now - HEARTBEAT_SECONDS
        self.flops, self.changed = flops, now

    def progress(self, name: str, each: float) -> Progress:
        done = self.flops - self.earlier
        # A loop may compute the same thing many times.
        total = each * math.ceil(done / each - 1e-9) if each else 0
        state = "done" if total and math.isclose(done, total) else "running"
        return Progress(name, state, self.changed - self.started, done, total)


class Watcher:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.events: deque[str] = deque(maxlen=_EVENTS)
        self.operations: list[Progress] = []
        self.drawing: tuple[str, Drawing] | None = None
        """The latest factorization's name, and how far it has come."""
        self.curve: tuple[str, Curve] | None = None
        """The latest solver's name and residuals."""
        self._lazy: dict[str, _LazyJob] | None = None
        self._numbers = itertools.count()
        self._done: dict[str, float] = {}

    def update(self, metrics: Metrics, operations: list[Operation]) -> None:
        metrics = {address: own for address, own in metrics.items() if "time" in own}
        self._update_workers(metrics)
        jobs = [(name, job) for own in metrics.values() for name, job in own["jobs"].items()]
        curves = {name: Curve(*job["curve"]) for name, job in jobs if "curve" in job}
        if solver := next((o for o in reversed(operations) if o.id in curves), None):
            self.curve = solver.name, curves[solver.id]
        worth = [
            o for o in operations if o.flops or o.state in _UNHAPPY or o.seconds > _BRIEF_SECONDS
        ]
        ended = [o for o in worth if o.ended is not None][-_ENDED:]
        shown = [*reversed(ended + [o for o in worth if o.ended is None])]
        # Workers forget old jobs, and take theirs along when they die.
        self._done = {o.id: max(flops_done(metrics, o.id), self._done.get(o.id, 0)) for o in shown}
        self.operations = self._lazy_progress(metrics, jobs) + [
            Progress(o.name, o.state, o.seconds, self._flops(o), o.flops, o.error) for o in shown
        ]
        drawings = {name: Drawing(*job["drawing"]) for name, job in jobs if "drawing" in job}
        if drawn := next((o for o in reversed(operations) if o.id in drawings), None):
            drawing = drawings[drawn.id]
            finished = drawing.panels if drawn.state == "done" else drawing.finished
            self.drawing = drawn.name, drawing._replace(finished=finished)

    def _flops(self, operation: Operation) -> float:
        return (
            operation.flops
            if operation.state == "done"
            else min(self._done[operation.id], operation.flops or math.inf)
        )

    def _update_workers(self, metrics: Metrics) -> None:
        first, present = not self.workers, {own["worker"] for own in metrics.values()}
        for name, worker in self.workers.items():
            if name not in present and worker.trouble != "lost":
                worker.trouble = "lost"
                self._note(f"worker {name} was lost")
        for address, own in sorted(
            metrics.items(), key=lambda w: (len(w[1]["worker"]), w[1]["worker"])
        ):
            name, known = own["worker"], self.workers.get(own["worker"])
            if not known or known.address != address:
                self.workers[name] = Worker(address, known.number if known else next(self._numbers))
                if not first:
                    self._note(f"worker {name} {'restarted' if known else 'joined'}")
            worker = self.workers[name]
            worker.trouble = f"silent for {own['silent']:.0f} s" * (own["silent"] > _SILENT_SECONDS)
            if not worker.samples or own["time"] > worker.now["time"]:
                worker.samples.append({key: own[key] for key in own if key != "jobs"})
        for name in [name for name, w in self.workers.items() if w.trouble == "lost"][:-_EVENTS]:
            del self.workers[name]

    def _note(self, event: str) -> None:
        self.events.append(f"{time.strftime('%H:%M:%S')} {event}")

    def _lazy_progress(self, metrics: Metrics, jobs: list[tuple[str, Any]]) -> list[Progress]:
        now, before, listed = time.monotonic(), self._lazy, []
        self._lazy = {}
        for name, job in {name: job for name, job in jobs if "lazy" in job}.items():
            flops = flops_done(metrics, name)
            # What is there at the first look happened before the monitor began.
            seen = _LazyJob(flops) if before is None else before.get(name, _LazyJob(0))
            seen.observe(flops, now)
            self._lazy[name] = seen
            if now - seen.changed <= _LAZY_SECONDS:
                listed.append(seen.progress(job["lazy"], job["total"]))
        return listed
