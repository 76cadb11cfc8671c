"""What the monitor knows: the workers' recent past, and how far each operation has come."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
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

Metrics = dict[str, dict[str, Any]]


@dataclass
class Worker:
    address: str
    number: int
    """Its own for as long as its name is, to choose its colour by."""
    samples: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=SAMPLES))
    trouble: str = ""
    _counted: tuple[float, float] = (-math.inf, 0)
    """The time and the flops of the last reading at which no task's flops were outstanding."""
    _stretch: float = 0
    """The seconds between that reading and the one of its kind before."""

    @property
    def now(self) -> dict[str, Any]:
        return self.samples[-1]

    def observe(self, sample: dict[str, Any]) -> None:
        """Add a reading, and give it a `pace` in flops per second.

        A task's flops arrive when it ends, so they are spread back over the readings during it.
        Until then the last pace is assumed, for at most twice as long as it was measured over.
        """
        (since, before), now, flops = self._counted, sample["time"], sample["flops"]
        if sample["busy"] and (not self.samples or flops == self.now["flops"]):
            recent = self.samples and now - since < 2 * self._stretch
            self.samples.append({**sample, "pace": self.now["pace"] if recent else 0})
            return
        self.samples.append(sample)
        for during in itertools.takewhile(lambda s: s["time"] > since, reversed(self.samples)):
            during["pace"] = (flops - before) / (now - since)
        self._counted, self._stretch = (now, flops), now - since

    def rates(self, total: str) -> list[float]:
        samples = list(self.samples)
        windows = (samples[max(0, i - _SMOOTHING) : i + 1] for i in range(1, len(samples)))
        return [_increase(own, total) / (own[-1]["time"] - own[0]["time"]) for own in windows]

    def rate(self, total: str) -> float:
        return 0 if self.trouble else (self.rates(total) or [0])[-1]


def _increase(samples: list[dict[str, Any]], total: str) -> float:
    if total == "flops":
        pairs = itertools.pairwise(samples)
        return sum(new["pace"] * (new["time"] - old["time"]) for old, new in pairs)
    return samples[-1][total] - samples[0][total]


class Progress(NamedTuple):
    id: str
    name: str
    state: str
    seconds: float
    ago: float
    """The seconds since it ended."""
    share: float
    """Of the work that is finished, or 0 if there is nothing to measure it by."""
    flops: float
    error: str = ""
    advanced: float = 0
    """Its `seconds` when it reached this share."""

    @property
    def left(self) -> float | None:
        if self.state != "running" or not self.share:
            return None
        left = self.advanced / self.share - self.seconds
        return left if left > 0 else None


class Watcher:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.events: deque[str] = deque(maxlen=_EVENTS)
        self.operations: list[Progress] = []
        self.drawing: tuple[str, Drawing] | None = None
        """The latest factorization's name, and how far it has come."""
        self.curve: tuple[str, Curve] | None = None
        """The latest solver's name and residuals."""
        self._numbers = itertools.count()
        self._stand_ins: dict[str, str] = {}
        """The state of each operation's lazy job. One row serves both, as for `to_numpy`."""

    @property
    def is_running(self) -> bool:
        return any(not row.ago for row in self.operations)

    def update(
        self, metrics: Metrics, operations: list[Operation], lazy: Sequence[dict[str, Any]] = ()
    ) -> None:
        metrics = {address: own for address, own in metrics.items() if "time" in own}
        self._update_workers(metrics)
        jobs = [(name, job) for own in metrics.values() for name, job in own["jobs"].items()]
        curves = {name: Curve(*job["curve"]) for name, job in jobs if "curve" in job}
        if solver := next((o for o in reversed(operations) if o.id in curves), None):
            self.curve = solver.name, curves[solver.id]
        self._update_rows(metrics, operations, lazy)
        drawings = {name: Drawing(*job["drawing"]) for name, job in jobs if "drawing" in job}
        if drawn := next((o for o in reversed(operations) if o.id in drawings), None):
            drawing = drawings[drawn.id]
            finished = drawing.panels if drawn.state == "done" else drawing.finished
            self.drawing = drawn.name, drawing._replace(finished=finished)

    def lose_touch(self, operations: list[Operation]) -> None:
        """Without news from the cluster, only the operations that have ended are known."""
        ours = {operation.id for operation in operations}
        rows = [row for row in self.operations if row.id not in ours]
        rows += self._eager_rows({}, operations)
        self._show([r._replace(state="unknown") if r.state == "running" else r for r in rows])

    def _update_rows(
        self, metrics: Metrics, operations: list[Operation], lazy: Sequence[dict[str, Any]]
    ) -> None:
        self._stand_ins = {job["operation"]: job["state"] for job in lazy}
        rows = [Progress(**{k: v for k, v in job.items() if k != "operation"}) for job in lazy]
        self._show(rows + self._eager_rows(metrics, operations))

    def _eager_rows(self, metrics: Metrics, operations: list[Operation]) -> list[Progress]:
        rows, now = [], time.monotonic()
        shown = {row.id: row.flops for row in self.operations}
        for o in operations:
            brief = o.state not in _UNHAPPY and o.seconds <= _BRIEF_SECONDS
            if not o.flops and (brief or self._stand_ins.get(o.id) in ("running", o.state)):
                continue
            # Workers forget old jobs, and take theirs along when they die.
            done = max(flops_done(metrics, o.id), shown.get(o.id, 0))
            done = o.flops if o.state == "done" else min(done, o.flops or math.inf)
            share, ago = done / o.flops if o.flops else 0, now - (o.ended or now)
            rows.append(Progress(o.id, o.name, o.state, o.seconds, ago, share, done, o.error))
        return rows

    def _show(self, rows: list[Progress]) -> None:
        """List the running operations and then the latest that ended, each newest first."""
        reached = {(row.id, row.share): row.advanced for row in self.operations}
        rows = [r._replace(advanced=reached.get((r.id, r.share), r.seconds)) for r in rows]
        rows.sort(key=lambda row: (row.ago, row.seconds))
        self.operations = rows[: sum(not row.ago for row in rows) + _ENDED]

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
                worker.observe({key: own[key] for key in own if key != "jobs"})
        for name in [name for name, w in self.workers.items() if w.trouble == "lost"][:-_EVENTS]:
            del self.workers[name]

    def _note(self, event: str) -> None:
        self.events.append(f"{time.strftime('%H:%M:%S')} {event}")
