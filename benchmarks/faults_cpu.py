"""The campaign of `faults`, on CPU workers."""

from __future__ import annotations

from collections.abc import Iterator

import multigpu as mg
from benchmarks.cpu import processor
from benchmarks.faults import STALL_SECONDS, tally

device = processor


def on_cpu_workers() -> Iterator[dict]:
    with mg.start(4, backend="cpu", stall_timeout=STALL_SECONDS) as cluster:
        yield tally(cluster, 100)
