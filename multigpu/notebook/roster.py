"""The monitor's workers: a row for each, or if there are many, a tile."""

from __future__ import annotations

from itertools import groupby

from multigpu.notebook.markup import Html, joined, tag
from multigpu.notebook.pictures import bar, colour, sparkline
from multigpu.notebook.watcher import Worker
from multigpu.runtime.monitoring.formatting import device_of, in_bytes, per_second

_MOST_ROWS = 12
_UNITS = {"flops": "FLOP", "received": "B"}
_TITLES = {"flops": "Arithmetic", "received": "Received"}


def roster(workers: list[Worker]) -> Html:
    workers = sorted(workers, key=lambda worker: (device_of(worker.now), worker.number))
    devices = [list(sharing) for _, sharing in groupby(workers, lambda w: device_of(w.now))]
    gpus = any(worker.now["backend"] == "cuda" for worker in workers)
    return _table(devices, gpus) if len(workers) <= _MOST_ROWS else _tiles(devices, gpus)


def _name(worker: Worker) -> Html:
    dot = tag("i", "mg-dot", style=f"background:{colour(worker.number)}")
    return joined(dot, tag("span", "mg-name", worker.now["worker"]))


def _busy(worker: Worker) -> str:
    share = None if worker.trouble else worker.now["utilisation"]
    return "unknown" if share is None else f"{share:.0%}"


def _table(devices: list[list[Worker]], gpus: bool) -> Html:
    workers = [worker for sharing in devices for worker in sharing]
    tops = {total: max((r for w in workers for r in w.rates(total)), default=0) for total in _UNITS}
    busy, memory = ("GPU", "Memory") if gpus else ("CPU", "RAM")
    titles = "Device", busy, "Worker", memory, "Spilled", *_TITLES.values()
    rows = [tag("tr", "", *(tag("th", "", title) for title in titles))]
    for sharing in devices:
        first = sharing[0].now
        where = (tag("div", "mg-faint", x) for x in (first["host"], first["device_id"])[: 1 + gpus])
        shared = [tag("td", "mg-device", first["device"], *where, rowspan=len(sharing))]
        if gpus:  # which is as busy for one of its workers as for another
            shared.append(_utilisation(min(sharing, key=lambda w: bool(w.trouble)), len(sharing)))
        for worker in sharing:
            own = [] if gpus else [_utilisation(worker, 1)]
            rows.append(tag("tr", "", *shared, *own, *_cells(worker, tops)))
            shared = []
    return tag("div", "mg-scroll", tag("table", "mg-workers", *rows))


def _utilisation(worker: Worker, rows: int) -> Html:
    history = [] if worker.trouble else [sample["utilisation"] for sample in worker.samples]
    line = sparkline(history, max([1, *filter(None, history)]))
    title = "GPU" if worker.now["backend"] == "cuda" else "CPU"
    return tag("td", "mg-utilisation", line, _busy(worker), rowspan=rows, title=title)


def _cell(title: str, *parts: object) -> Html:
    """A narrow panel has no row of titles, so each cell carries its own."""
    return tag("td", "", *parts, title=title)


def _cells(worker: Worker, tops: dict[str, float]) -> list[Html]:
    now, used = worker.now, [sample["used"] for sample in worker.samples]
    name = tag("td", "mg-worker", _name(worker), tag("div", "mg-error", worker.trouble))
    if worker.trouble:  # Its last readings may be long out of date.
        return [name, tag("td", "", colspan=4)]
    limit = tag("span", "mg-faint", f" of {in_bytes(now['limit'])}")
    return [
        name,
        _cell("Memory", sparkline(used, now["limit"]), in_bytes(now["used"]), limit),
        _cell("Spilled", in_bytes(now["spilled"])),
        *(
            _cell(
                _TITLES[total],
                sparkline(worker.rates(total), tops[total]),
                per_second(worker.rate(total), unit),
            )
            for total, unit in _UNITS.items()
        ),
    ]


def _tiles(devices: list[list[Worker]], gpus: bool) -> Html:
    parts = []
    for host, own in groupby(devices, lambda sharing: sharing[0].now["host"]):
        tiles = [_tile(w, shared=gpus and i > 0) for sharing in own for i, w in enumerate(sharing)]
        parts += [tag("div", "mg-faint mg-host", host), tag("div", "mg-tiles", *tiles)]
    legend = "Each worker's utilisation, memory against its limit, arithmetic, and data received."
    return joined(tag("div", "mg-hosts", *parts), tag("div", "mg-faint", legend))


def _tile(worker: Worker, *, shared: bool) -> Html:
    now = worker.now
    busy = tag("span", "mg-busy", "shared" if shared else _busy(worker))
    title = tag("div", "", _name(worker), busy)
    if worker.trouble:
        return tag("div", "mg-tile", title, tag("div", "mg-error", worker.trouble))
    return tag(
        "div",
        "mg-tile",
        title,
        bar(now["used"] / max(now["limit"], 1)),
        tag("div", "", per_second(worker.rate("flops"), "FLOP")),
        tag("div", "mg-faint", per_second(worker.rate("received"), "B")),
        tag("div", "mg-spilled", f"{in_bytes(now['spilled'])} spilled") if now["spilled"] else "",
    )
