"""How time and memory grow, from a usual size to ten times the entries or the chunks.

It runs on the CPU backend. Time is the processor's for work in this process, and the wall clock's
on workers. Memory is the most that Python and NumPy hold in this process during a call, beyond its
operands; so it leaves out FLINT's, and that of the workers.
"""

from __future__ import annotations

import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import dask
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import multigpu as mg
from benchmarks.cpu import processor
from benchmarks.growth_cases import IN_PROCESS, ON_WORKERS, Call, Case, Operands

CHUNKS, CHUNKS_ON_WORKERS = 40, 15
_MOST_RUNS, _ENOUGH_SECONDS = 3, 0.25
_NOISE = {"seconds": 1e-3, "peak_bytes": 2**17}
"""A figure below these counts as this much in a ratio."""


def device() -> str:
    return f"{CPU_COUNT} cores of {processor()}"


def complete(call: Call) -> None:
    """Make the call, and compute what it leaves lazy."""
    result = call()
    dask.persist(*filter(dask.is_dask_collection, result if type(result) is tuple else [result]))


def _measure(case: Case, operands: Operands) -> dict:
    """The least time of a few runs, and the memory of another, since counting it is slow."""
    clock = time.perf_counter if operands.cluster else time.process_time
    seconds, began = [], time.perf_counter()
    while len(seconds) < _MOST_RUNS and time.perf_counter() - began < _ENOUGH_SECONDS:
        # This turns off Python's collector, whose rare full passes would fall on the larger size.
        seconds.append(timeit.timeit(partial(complete, case(operands)), timer=clock, number=1))
    call = case(operands)
    tracemalloc.start()
    complete(call)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": round(min(seconds), 6), "peak_bytes": peak}


def _rows(name: str, case: Case, usual: Operands, chunks: int) -> Iterator[dict]:
    """A case whose operands have no chunks has no row for them."""
    complete(case(small := replace(usual, scale=0.05, chunks=2)))  # This imports and compiles.
    pairs = {"entries": (usual, replace(usual, scale=10))}
    if small.were_cut:
        pairs["chunks"] = replace(usual, chunks=chunks), replace(usual, chunks=10 * chunks)
    for grown, pair in pairs.items():
        before, after = (_measure(case, operands) for operands in pair)
        growth = {k: round(max(after[k], x) / max(before[k], x), 1) for k, x in _NOISE.items()}
        print(
            f"{name}, 10× the {grown}: {after['seconds'] * 1e3:.1f} ms, {growth['seconds']}×; "
            f"{after['peak_bytes'] / 2**20:.1f} MiB, {growth['peak_bytes']}×"
        )
        yield {"work": name, "grown": grown, "usual": before, "tenfold": after, "growth": growth}


def _family(family: str, cases: dict[str, Case], usual: Operands, chunks: int) -> Iterator[dict]:
    """Every row, unlisted in the manual, and then for the manual the steepest of them."""
    rows = [row for name, case in cases.items() for row in _rows(name, case, usual, chunks)]
    yield from ({"family": family, **row, "unlisted": True} for row in rows)
    for grown in ("entries", "chunks"):
        alike = [row for row in rows if row["grown"] == grown]
        cells = {"family": family, "10× the": grown, "calls": str(len(alike))}
        for title, figure in (("time", "seconds"), ("memory", "peak_bytes")):
            growth, name = max((row["growth"][figure], row["work"]) for row in alike)
            cells[f"steepest {title}"] = f"{growth:.3g}× ({name})"
        yield {"cells": cells}


def on_cpu() -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as folder:
        usual = Operands(Path(folder))
        with threadpool_limits(1), dask.config.set(scheduler="sync"):
            for family, cases in IN_PROCESS.items():
                yield from _family(family, cases, usual, CHUNKS)
        # The operands travel in the graph, so that the client's work on them is measured too.
        quiet = dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})
        with quiet, mg.start(2, backend="cpu") as cluster:
            usual = replace(usual, chunks=2, cluster=cluster)
            yield from _family("on two workers", ON_WORKERS, usual, CHUNKS_ON_WORKERS)
