"""expm from a .npy file to a Zarr folder on one worker, beside a plain copy of the file.

Both read from the page cache, and both wait until their output is on the disk.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import multigpu as mg
from benchmarks.harness import Timing, peak_bytes, row, workers_on_one_gpu
from tests.support import precise_expm, relative_error

N, PIECE_BYTES = 8, 2**24
SECONDS = 14
"""No further pair of runs starts after this long."""


def _write_stack(path: Path, pieces: int) -> None:
    piece = np.random.default_rng(0).standard_normal((PIECE_BYTES // (8 * N * N), N, N)) / N
    with path.open("wb") as file:
        fields = {"descr": "<f8", "fortran_order": False, "shape": (pieces * len(piece), N, N)}
        np.lib.format.write_array_header_1_0(file, fields)
        for i in range(pieces):
            file.write((piece * (1 + i / pieces)).data)
        file.flush()
        os.fsync(file.fileno())


def _copy(source: Path, target: Path) -> float:
    buffer, start = memoryview(bytearray(PIECE_BYTES)), time.perf_counter()
    with source.open("rb") as reader, target.open("wb") as writer:
        while count := reader.readinto(buffer):
            writer.write(buffer[:count])
        writer.flush()
        os.fsync(writer.fileno())
    seconds = time.perf_counter() - start
    target.unlink()
    return seconds


def _stream(cluster: mg.Cluster, source: Path, target: Path) -> tuple[float, float, int]:
    """The time, the error of the last matrices, and the most host memory of worker and client."""
    processes = [psutil.Process(), *map(psutil.Process, cluster.client.run(os.getpid).values())]
    over, resident = threading.Event(), [0]

    def sample() -> None:
        while not over.wait(0.01):
            resident.append(sum(process.memory_info().rss for process in processes))

    (sampler := threading.Thread(target=sample)).start()
    try:
        start = time.perf_counter()
        mg.save(target, mg.expm(mg.load(source)))
        seconds = time.perf_counter() - start
    finally:
        over.set()
        sampler.join()
    error = relative_error(mg.load(target)[-8:], precise_expm(np.load(source, mmap_mode="r")[-8:]))
    shutil.rmtree(target)
    return seconds, float(error), max(resident)


def _compare(cluster: mg.Cluster, folder: Path, pieces: int, most_runs: int) -> dict:
    source, on_gpu = folder / "a.npy", cluster.backend == "cuda"
    _write_stack(source, pieces)
    if on_gpu:
        cluster.client.run(peak_bytes, True)
    runs, copies, deadline = [], [], time.monotonic() + SECONDS
    while not runs or (len(runs) < most_runs and time.monotonic() < deadline):
        copies.append(_copy(source, folder / "copy"))
        runs.append(_stream(cluster, source, folder / "out.zarr"))
    seconds, errors, resident = zip(*runs, strict=True)
    ours, size = Timing(list(seconds), max(errors)), pieces * PIECE_BYTES
    note = f"{size / ours.median / 1e9:.2f} GB/s; peak {max(resident) / 2**20:.0f} MiB on the host"
    if on_gpu:
        note += f", {max(cluster.client.run(peak_bytes, False).values()) / 2**20:.0f} on the GPU"
    work = f"expm, {N}×{N}, {size / 2**30:.3g} GiB from .npy to Zarr"
    return row(work, ours, "a plain copy", Timing(copies), note=note)


def on(cluster: mg.Cluster, pieces: int = 24) -> Iterator[dict]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_stack(folder / "a.npy", 8)  # compiles the kernel, and loads the libraries
        _stream(cluster, folder / "a.npy", folder / "out.zarr")
        yield _compare(cluster, folder, pieces, 3)
        yield _compare(cluster, folder, 10 * pieces, 3)


def through_dask() -> Iterator[dict]:
    with workers_on_one_gpu(1) as cluster:
        yield from on(cluster)
