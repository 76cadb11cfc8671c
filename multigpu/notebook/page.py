"""The monitor's HTML: its heading, the operations, and the map."""

from __future__ import annotations

from multigpu.notebook.markup import Html, joined, tag
from multigpu.notebook.pictures import bar, colour, matrix_map, residual_curve
from multigpu.notebook.roster import roster
from multigpu.notebook.watcher import Progress, Watcher
from multigpu.runtime.monitoring.formatting import counted, describe_devices, in_seconds, per_second

_ERROR_LENGTH = 400


def heading(watcher: Watcher, notice: str = "") -> Html:
    alive = [worker for worker in watcher.workers.values() if worker.trouble != "lost"]
    what = describe_devices([worker.now for worker in alive]) if alive else "no workers"
    what = what.replace(" x ", " × ")
    if (hosts := len({worker.now["host"] for worker in alive})) > 1:
        what += f", on {hosts} hosts"
    rate = notice or per_second(sum(worker.rate("flops") for worker in alive), "FLOP")
    parts = tag("b", "", "multigpu"), tag("span", "", what), tag("b", "mg-rate", rate)
    return tag("div", "mg-heading", *parts)


def body(watcher: Watcher, *, live: bool = True) -> Html:
    """Unless it is `live`, the body leaves out the workers' readings."""
    operations = [*map(_operation, watcher.operations)] or [
        tag("div", "mg-faint", "Nothing has run yet.")
    ]
    return joined(
        tag(
            "div",
            "mg-work",
            tag("div", "mg-operations", *operations),
            _curve(watcher),
            _map(watcher),
        ),
        roster(list(watcher.workers.values())) if live else "",
        tag("div", "mg-events", *(tag("div", "", event) for event in watcher.events)),
    )


def _operation(progress: Progress) -> Html:
    state, seconds, left = progress.state, progress.seconds, progress.left
    share, status, time = progress.share, state, in_seconds(seconds)
    if state == "running":
        status = f"{min(share, 0.99):.0%}" if share else state
        time = f"{in_seconds(round(left) or 1)} left" if left else f"{time} so far"
    known = progress.flops and seconds and state != "unknown"
    return tag(
        "div",
        "mg-operation",
        tag("b", "", progress.name),
        bar(1 if state == "done" else share or None, f"mg-{state}"),
        tag("span", f"mg-status mg-{state}", status),
        tag("span", "mg-time", "" if state == "unknown" else time),
        tag("span", "", per_second(progress.flops / seconds, "FLOP") if known else ""),
        tag("div", "mg-error", progress.error[:_ERROR_LENGTH]) if progress.error else "",
    )


def _map(watcher: Watcher) -> Html:
    if not watcher.drawing:
        return Html()
    name, drawing = watcher.drawing
    colours = {worker.address: colour(worker.number) for worker in watcher.workers.values()}
    (rows, columns), panels = drawing.shape, counted(drawing.panels, "panel")
    lines = f"{name}, {rows:,} × {columns:,}", f"{drawing.finished} of {panels}"
    caption = (tag("div", "mg-faint", line) for line in lines)
    return tag("div", "mg-map", matrix_map(drawing, colours), *caption)


def _curve(watcher: Watcher) -> Html:
    if not watcher.curve:
        return Html()
    name, curve = watcher.curve
    lines = (
        f"{name}, iteration {curve.iterations[-1]:,}",
        f"residual {curve.residuals[-1]:.1e}, aiming at {curve.target:g}",
    )
    return tag("div", "mg-map", residual_curve(curve), *(tag("div", "mg-faint", x) for x in lines))
