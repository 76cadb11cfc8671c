"""Counting finished chunks: with a bar on a terminal, and in a log with a line now and then."""

from __future__ import annotations

import sys
import time
from contextlib import ExitStack
from typing import Any

import dask

from multigpu.runtime.monitoring.formatting import in_seconds
from multigpu.runtime.monitoring.progress_bar import DELAY_SECONDS

LINE_SECONDS = 30.0


class Progress(ExitStack):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.initial, self.total = 0, 1
        self._name, self._wanted = name, dask.config.get("multigpu.progress", True)
        self._started: float | None = None
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        now = time.monotonic()
        if self._started is None:
            self.initial, self.total, self._started, self._shown = done, total, now, now
            self._open()
        elif self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._wanted and done > self.initial and now - self._shown >= LINE_SECONDS:
            self._shown, left = now, (now - self._started) * (total - done) / (done - self.initial)
            print(
                f"{self._name}: {done} of {total} chunks, about {in_seconds(left)} left",
                file=sys.stderr,
                flush=True,
            )

    def _open(self) -> None:
        self.enter_context(dask.config.set({"multigpu.progress": False}))  # the bar of flops
        if self._wanted and sys.stderr.isatty():
            from tqdm import tqdm

            counts = {"initial": self.initial, "total": self.total, "unit": "chunk"}
            bar = tqdm(desc=self._name, delay=DELAY_SECONDS, leave=False, **counts)
            self._bar = self.enter_context(bar)
