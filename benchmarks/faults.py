"""Killing a worker at seeded random moments of each family of operation."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path

import dask
import numpy as np

import multigpu as mg
from benchmarks.fault_jobs import Job, jobs, on_host

RIGHT, LOST_AFTERWARDS, LOST, WRONG, HUNG = OUTCOMES = (
    "right",
    "result lost after the call",
    "call raised WorkerLostError",
    "wrong",
    "hung",
)
STALL_SECONDS = 60


def _with_a_kill(job: Job, pid: int, delay: float) -> str | None:
    """None if the call was over before the moment came."""
    operands, killed = job.placed(), threading.Event()

    def kill() -> None:
        killed.set()
        os.kill(pid, signal.SIGKILL)

    timer, start, outcome = threading.Timer(delay, kill), time.monotonic(), LOST
    timer.start()
    try:
        result, outcome = job.call(*operands), LOST_AFTERWARDS
        timer.cancel()
        timer.join()
        outcome = RIGHT if job.is_right(on_host(result)) else WRONG
    except mg.WorkerLostError as error:
        print(f"  {error}")
    finally:
        timer.cancel()
    if outcome == RIGHT and not killed.is_set():
        return None
    return HUNG if time.monotonic() - start > STALL_SECONDS else outcome


def campaign(
    cluster: mg.Cluster, kills: int, seed: int, families: Sequence[str] = ()
) -> Iterator[tuple[str, str]]:
    """Each kill's family and outcome. The moment is uniform over the time of a call unharmed."""
    rng, workers, seconds = np.random.default_rng(seed), len(cluster.devices), {}
    with tempfile.TemporaryDirectory() as folder:
        known = jobs(Path(folder))
        for _, name in zip(range(kills), cycle(families or known)):
            if name not in seconds:
                operands, start = known[name].placed(), time.monotonic()
                known[name].call(*operands)
                seconds[name] = time.monotonic() - start
            outcome, share = None, rng.random()
            address, pid = sorted(cluster.client.run(os.getpid).items())[rng.integers(workers)]
            while not (outcome := _with_a_kill(known[name], pid, share * seconds[name])):
                seconds[name] /= 2
            while address in (present := cluster.client.nthreads()) or len(present) < workers:
                time.sleep(0.05)
            yield name, outcome


def tally(cluster: mg.Cluster, kills: int, families: Sequence[str] = ()) -> dict:
    """Run the campaign on a 2 x 2 grid. It proves nothing unless some answer was checked."""
    counts, seen = Counter[str](), set()
    with cluster.using(4, grid=(2, 2)):
        for name, outcome in campaign(cluster, kills, 0, families):
            print(f"{name}: {outcome}", flush=True)
            counts[outcome] += 1
            seen.add(name)
    if not counts[RIGHT] + counts[WRONG]:
        raise RuntimeError(f"no answer was checked after any of the {kills} kills")
    cells = {"grid": "2×2", "families": len(seen), "kills": kills}
    cells |= {outcome: counts[outcome] for outcome in OUTCOMES}
    return {"cells": {name: str(count) for name, count in cells.items()}}


def on_gpu_workers() -> Iterator[dict]:
    """The workers share a GPU, and talk by NCCL."""
    families = "Cholesky", "LU", "QR", "matmul", "LDL", "inv", "mixed precision", "large expm"
    options = {"CUDA_VISIBLE_DEVICES": "0", "stall_timeout": STALL_SECONDS}
    with (
        dask.config.set({"multigpu.nccl": True}),
        mg.start(4, backend="cuda", **options) as cluster,
    ):
        yield tally(cluster, 20, (*families, "tall QR", "cg"))
