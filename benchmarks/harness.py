"""Timing, and the files of results."""

from __future__ import annotations

import datetime
import json
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import multigpu as mg
from multigpu.backend.select import cuda_backend

RESULTS = Path(__file__).parent / "results"
WARM_UP_SECONDS = 0.1


@dataclass
class Timing:
    seconds: list[float]
    error: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def summary(self) -> dict[str, Any]:
        times = {"median": self.median, "least": min(self.seconds), "most": max(self.seconds)}
        rounded = {f"{name}_seconds": round(value, 7) for name, value in times.items()}
        return {**rounded, "runs": len(self.seconds), "error": self.error}


def wait_for_gpu() -> None:
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.Device().synchronize()


def measure(
    run: Callable[[], Any],
    error: Callable[[Any], float] | None = None,
    *,
    repeats: int,
    before: Callable[[], Any] = lambda: None,
    warmed: bool = False,
    budget: float = math.inf,
) -> Timing:
    """Wall-clock times until the GPU is idle, after a warm-up, and the last run's error.

    There are fewer `repeats` if they have taken the `budget` of seconds.
    """
    seconds: list[float] = []
    warm, result = 0 if warmed else None, None
    while len(seconds) < repeats and sum(seconds) < budget:
        result = None
        before()
        wait_for_gpu()
        start = time.perf_counter()
        result = run()
        wait_for_gpu()
        end = time.perf_counter()
        if warm is None:  # the first call compiles, and the clocks then take a while to rise
            warm = end + min(WARM_UP_SECONDS, budget / 4) * (end - start < 0.05 or repeats > 7)
        elif start >= warm:
            seconds.append(end - start)
    return Timing(seconds, float(error(result)) if error else None)


def settle() -> None:
    """Workers free the last run's results some time after the caller drops them."""
    time.sleep(0.1)


def workers_on_one_gpu(count: int, **options: Any) -> Any:
    return mg.start(count, backend="cuda", CUDA_VISIBLE_DEVICES="0", **options)


def peak_bytes(reset: bool) -> int:
    """On a worker: the most that it has allocated since the call that had `reset`."""
    counter = cuda_backend().pool.statistics
    return counter.push_counters().peak_bytes if reset else counter.pop_counters().peak_bytes


def row(work: str, ours: Timing, peer: str | None, theirs: Timing | None, **more: Any) -> dict:
    """One line of results. `more` may hold `flops`, `bytes` and a `note`."""
    line = {"work": work, **ours.summary(), **more}
    if theirs:
        line["peer"] = {"name": peer, **theirs.summary()}
    ratio = f"{theirs.median / ours.median:.2f}x {peer}" if theirs else ""
    print(
        f"{work}: {ours.median * 1e3:.3f} ms, error {ours.error or 0:.0e}",
        ratio,
        more.get("note", ""),
    )
    return line


def row_beside_fastest(work: str, ours: Timing, peers: dict[str, Timing]) -> dict:
    """The fastest peer is the row's own, and the others are in its note."""
    fastest, *others = sorted(peers, key=lambda name: peers[name].median)
    note = ", ".join(f"{name}: {peers[name].median * 1e3:.3g} ms" for name in others)
    return row(work, ours, fastest, peers[fastest], note=note)


def machine(device: str) -> dict[str, Any]:
    packages = "numpy", "scipy", "dask", "dask-cuda", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax"
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "device": device,
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in packages if name in installed},
    }


def gpu_name() -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def free_gpu_memory() -> None:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def save(folder: Path, suite: str, device: str, rows: list[dict]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"  {json.dumps(line)}" for line in rows)
    text = f'{{"machine": {json.dumps(machine(device))},\n "rows": [\n{lines}\n]}}\n'
    (folder / f"{suite}.json").write_text(text)
