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


def body(watcher: Watcher) -> Html:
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
        roster(list(watcher.workers.values())),
        tag("div", "mg-events", *(tag("div", "", event) for event in watcher.events)),
    )


def _operation(progress: Progress) -> Html:
    name, state, seconds, done, _, error = progress
    status = f"{progress.share:.0%}" if state == "running" and progress.share is not None else state
    left = progress.left
    return joined(
        tag("b", "", name),
        bar(progress.share, f"mg-{state}"),
        tag("span", f"mg-status mg-{state}", status),
        tag(
            "span",
            "",
            in_seconds(seconds) if left is None else f"{in_seconds(round(left) or 1)} left",
        ),
        tag("span", "", per_second(done / seconds, "FLOP") if done and seconds else ""),
        tag("div", "mg-error", error[:_ERROR_LENGTH]) if error else "",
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
