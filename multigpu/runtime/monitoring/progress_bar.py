"""A progress bar for long operations, on a terminal only."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask

from multigpu.errors import WorkerLostError
from multigpu.runtime.monitoring.activity import Operation
from multigpu.runtime.monitoring.metrics import flops_done

DELAY_SECONDS, _INTERVAL_SECONDS = 2.0, 0.5


@contextmanager
def progress_bar(operation: Operation, metrics: Callable[[], dict[str, Any]]) -> Iterator[None]:
    terminal = getattr(sys.stderr, "isatty", bool)()
    if not (terminal and dask.config.get("multigpu.progress", True)):
        yield
        return
    over = threading.Event()
    drawer = threading.Thread(target=_draw, args=(operation, metrics, over), daemon=True)
    drawer.start()
    try:
        yield
    finally:
        over.set()
        drawer.join()


def _draw(
    operation: Operation, metrics: Callable[[], dict[str, Any]], over: threading.Event
) -> None:
    if over.wait(DELAY_SECONDS):
        return
    from tqdm import tqdm

    with tqdm(desc=operation.name, unit="FLOP", unit_scale=True, leave=False, smoothing=0) as bar:
        bar.start_t -= operation.seconds
        while not over.is_set():
            try:
                bar.n = min(flops_done(metrics(), operation.id), operation.flops)
            except (WorkerLostError, OSError):  # The operation raises its own error for this.
                return
            bar.total = operation.flops or None
            bar.refresh()
            over.wait(_INTERVAL_SECONDS)
