"""The figures of a trace and of a scaling experiment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from multigpu.notebook.events import Event
from multigpu.runtime.execution.immediate import HERE

_STREAMS = "main", "panel", "update 1", "update 2", "transfers"
_KINDS = 9
"""That get a colour of their own."""


def _plain(text: str) -> str:
    return text.replace("$", r"\$")


def _kind(event: Event) -> str:
    return "transfer" if event.stream == "transfers" else f"{event.operation} {event.task}"


def timeline(events: Sequence[Event], ax: Any) -> Any:
    lanes = sorted(
        {(e.worker, e.stream) for e in events},
        key=lambda w: (len(w[0]), w[0], _STREAMS.index(w[1])),
    )
    ax = ax or plt.subplots(figsize=(10, min(1.2 + 0.32 * len(lanes), 40)), layout="constrained")[1]
    totals: dict[str, float] = {}
    for event in events:
        totals[_kind(event)] = totals.get(_kind(event), 0) + event.end - event.start
    longest = sorted(totals, key=lambda kind: -totals[kind])[:_KINDS]
    colours = dict(zip(longest, (f"C{i}" for i in (0, 1, 2, 3, 4, 5, 6, 8, 9)), strict=False))

    bars: dict[tuple[int, str], list[tuple[float, float]]] = {}
    heights = {lane: y for y, lane in enumerate(lanes)}
    for event in events:
        kind = _kind(event) if _kind(event) in colours else "other"
        bars.setdefault((heights[event.worker, event.stream], kind), []).append(
            (event.start, event.end - event.start)
        )
    handles = {}
    for (y, kind), spans in bars.items():
        colour = colours.get(kind, "C7")
        handles[kind] = ax.broken_barh(
            spans, (y - 0.38, 0.76), facecolors=colour, edgecolors="white", linewidths=0.3
        )

    names = [
        f"{'' if worker == HERE else 'worker '}{_plain(worker)}: {stream}"
        for worker, stream in lanes
    ]
    ax.set(
        yticks=range(len(lanes)),
        yticklabels=names,
        xlabel="seconds",
        ylim=(max(len(lanes), 1) - 0.4, -0.6),
    )
    ax.set_xlim(left=0)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    if kinds := [kind for kind in (*longest, "other") if kind in handles]:
        ax.legend(
            [handles[k] for k in kinds],
            kinds,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=5,
            frameon=False,
            fontsize="small",
        )
    return ax


def speedup(rows: Sequence[dict[str, Any]], weak: bool, ax: Any) -> Any:
    ax = ax or plt.subplots(figsize=(5.5, 4), layout="constrained")[1]
    counts, gpus = np.array([row["workers"] for row in rows]), bool(rows[0]["gpus"])
    real = np.array([row["speedup"] is not None for row in rows])
    speed = np.array([row["relative_speed"] for row in rows])
    extremes = speed * np.array(
        [[row["seconds"] / row[end] for row in rows] for end in ("most", "least")]
    )
    spread = abs(extremes - speed)

    if real.any():
        ideal = counts[real] / counts[0]
        ax.plot(counts[real], ideal, "--", color="C7", label="ideal")
        label = "a GPU for each worker" if gpus else "CPU workers"
        ax.errorbar(counts[real], speed[real], spread[:, real], fmt="o-", capsize=3, label=label)
    if not real.all():
        label = "workers sharing GPUs: not a speed-up over GPUs"
        ax.errorbar(
            counts[~real],
            speed[~real],
            spread[:, ~real],
            fmt="s",
            mfc="none",
            color="C1",
            capsize=3,
            label=label,
        )
    what = ("scaled speed-up" if weak else "speed-up") if real.all() else "relative speed"
    title = f"{'Weak' if weak else 'Strong'} scaling on {_plain(rows[-1]['device'])}"
    ax.set(
        xticks=counts, xlabel="workers", ylabel=f"{what}, against {rows[0]['label']}", title=title
    )
    ax.set_ylim(0, 1.25 * ax.get_ylim()[1])
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    ax.legend(frameon=False, loc="upper left")
    return ax
