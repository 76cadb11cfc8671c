"""What the monitor costs, and whether its readings are true."""

from __future__ import annotations

import statistics
import subprocess
import threading
import time
from collections.abc import Iterator

import multigpu as mg
from benchmarks.harness import measure, settle, workers_on_one_gpu
from benchmarks.matrices import definite
from multigpu.notebook.watcher import Worker

N, ROUNDS = 49152, 6


def _smi() -> float:
    query = [
        "nvidia-smi",
        "-i",
        "0",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
    ]
    return float(subprocess.run(query, capture_output=True, check=True).stdout)


def _cells(reading: str, ours: str, theirs: str, source: str) -> dict:
    print(reading, ours, theirs)
    return {
        "cells": {
            "reading": reading,
            "with the monitor": ours,
            "reference": theirs,
            "which is": source,
        }
    }


def _utilisation(worker: Worker, since: float) -> float:
    return 100 * statistics.mean(s["utilisation"] for s in worker.samples if s["time"] > since)


def through_dask() -> Iterator[dict]:
    with workers_on_one_gpu(1):
        a, seconds = definite(N).on_workers(), {False: [], True: []}
        mg.Cholesky(a)
        for watched in [False, True, True, False] * (ROUNDS // 2):
            panel = mg.monitor() if watched else None
            seconds[watched] += measure(
                lambda: mg.Cholesky(a), repeats=1, before=settle, warmed=True
            ).seconds
            if panel:
                panel.close()
        times = (f"{statistics.median(seconds[watched]) * 1e3:.0f} ms" for watched in (True, False))
        yield _cells(f"Cholesky, n={N}", *times, "the same without it")

        panel, over, readings = mg.monitor(), threading.Event(), []

        def read() -> None:
            while not over.wait(0.2):
                readings.append(_smi())

        mg.Cholesky(a)
        threading.Thread(target=read).start()
        start, count = time.time(), 10
        for _ in range(count):
            mg.Cholesky(a)
        over.set()
        elapsed, (worker,) = time.time() - start, panel._watcher.workers.values()
        rate = statistics.mean(worker.rates("flops")[-int(2 * elapsed) + 3 :])
        busy = f"{_utilisation(worker, start):.0f}%", f"{statistics.mean(readings):.0f}%"
        yield _cells("mean utilisation, in ten of those", *busy, "nvidia-smi")
        rates = (f"{x / 1e12:.1f} TFLOP/s" for x in (rate, count * N**3 / 3 / elapsed))
        yield _cells("mean rate", *rates, "n³/3 over the wall-clock time")
        time.sleep(2)
        yield _cells(
            "utilisation afterwards",
            f"{worker.now['utilisation']:.0%}",
            f"{_smi():.0f}%",
            "nvidia-smi",
        )
        yield _cells(
            "memory afterwards",
            f"{worker.now['used'] / 2**30:.2f} GiB",
            f"{a.nbytes / 2**30:.2f} GiB",
            "the matrix",
        )
        panel.close()
