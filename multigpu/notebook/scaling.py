"""Timing one job on more and more of a cluster's workers."""

from __future__ import annotations

import csv
import datetime
import io
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from dask import is_dask_collection
from distributed import Future, futures_of

from multigpu.files.output import writing
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.operands import positive_integer
from multigpu.runtime.execution.retry import run_operation
from multigpu.runtime.execution.supervisor import progress
from multigpu.runtime.monitoring.formatting import counted, device_of
from multigpu.runtime.monitoring.warning import warn

_PACKAGES = [
    "multigpu",
    "numpy",
    "scipy",
    "dask",
    "distributed",
    "dask-cuda",
    "cupy-cuda12x",
    "cupy-cuda13x",
]
Row = dict[str, Any]


def scaling(
    job: Callable[[int], Callable[[], object]],
    *,
    workers: Iterable[int] | None = None,
    repeats: int = 3,
    weak: bool = False,
) -> Scaling:
    """Time a job on the first n workers of the current cluster, for several n.

    Parameters
    ----------
    job
        Inside ``cluster.using(n)``, ``job(n)`` prepares, and returns the call to time. Dask arrays
        that the call returns are computed within that time.
    workers
        By default those of 1, 2 and 4 that the cluster has. The fewest are the baseline.
    repeats
        Timed calls, after one to warm up.
    weak
        Whether the job's work grows in proportion to n, so that the ideal time is constant.

    Returns
    -------
    A result with ``to_frame()``, ``plot()`` and ``save()``.
    """
    team, repeats = workers_for(None, "mg.scaling"), positive_integer("repeats", repeats)
    roster = team.roster()
    if not callable(job):
        raise TypeError(f"job must be a function of the number of workers, not {job!r}")
    if workers is not None and not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of counts, such as [1, 2, 4], not {workers!r}")
    default = [n for n in (1, 2, 4) if n <= len(roster)]
    counts = sorted(
        {positive_integer("workers", n) for n in (default if workers is None else workers)}
    )
    if not counts or counts[-1] > len(roster):
        raise ValueError(
            f"workers must be counts from 1 to the cluster's {len(roster)}, not {counts}"
        )

    rows, versions = [], _versions_of(team)
    for count in counts:
        with team.using(count):
            call = job(count)
            if not callable(call):
                raise TypeError(
                    f"job({count}) must return the call to time, such as lambda: mg.LU(a)"
                )
            seconds = [_timed(team, call) for _ in range(1 + repeats)][1:]
            del call
        rows.append(_row(roster[:count], seconds))
    return Scaling(rows, bool(weak), versions)


def _compute(team: Workers, lazy: list[Any]) -> None:
    started = [x if isinstance(x, Future) else team.client.persist(x) for x in lazy]
    team.watchdog.wait(futures_of(started))


def _timed(team: Workers, call: Callable[[], object]) -> float:
    before = _finished_tasks(team)
    start, result = time.perf_counter(), call()
    if lazy := [x for x in _leaves(result) if is_dask_collection(x) or isinstance(x, Future)]:
        run_operation(team, "compute", 0, partial(_compute, team, lazy))
    seconds = time.perf_counter() - start
    if _finished_tasks(team) == before:
        warn("the timed call ran nothing on the workers; put its operands there with mg.asarray")
    del result, lazy
    time.sleep(0.05)  # The workers free it meanwhile.
    return seconds


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _finished_tasks(team: Workers) -> int:
    return team.watchdog.call(lambda: team.client.run_on_scheduler(progress, 0))[0]


def _row(workers: Sequence[dict[str, Any]], seconds: list[float]) -> Row:
    devices, gpus = len(set(map(device_of, workers))), workers[0]["backend"] == "cuda"
    shared = gpus and devices < len(workers)
    label = counted(devices, "GPU") if gpus else counted(len(workers), "CPU worker")
    return {
        "workers": len(workers),
        "gpus": devices * gpus,
        "shared": shared,
        "label": f"{len(workers)} workers sharing {label}" if shared else label,
        "seconds": statistics.median(seconds),
        "least": min(seconds),
        "most": max(seconds),
        "repeats": len(seconds),
        "device": " and ".join(sorted({worker["device"] for worker in workers})),
        "hosts": len({worker["host"] for worker in workers}),
    }


def _versions_of(team: Workers) -> str:
    (text,) = team.run(_versions, on=team.placement()[:1]).values()
    return text


def _versions() -> str:
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    found = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    return ", ".join([f"Python {platform.python_version()}", *found])


class Scaling:
    def __init__(self, rows: list[Row], weak: bool, versions: str) -> None:
        base, self._weak, self._rows = rows[0], weak, []
        for row in rows:
            times = row["workers"] / base["workers"]
            speed = base["seconds"] / row["seconds"] * (times if weak else 1)
            # Workers that share a GPU add no hardware, so they have no speed-up to show.
            real = not (row["shared"] or base["shared"])
            self._rows.append(
                {
                    **row,
                    "relative_speed": speed,
                    "speedup": speed if real else None,
                    "efficiency": speed / times if real else None,
                    "scaling": "weak" if weak else "strong",
                    "date": datetime.date.today().isoformat(),
                    "versions": versions,
                }
            )

    def to_frame(self) -> Any:
        """A pandas DataFrame, with a row for each count. docs/notebook.md lists its columns."""
        import pandas

        return pandas.DataFrame(self._rows).astype({"speedup": float, "efficiency": float})

    def plot(self, ax: Any = None) -> Any:
        """Draw the speed-up, its spread and the ideal line. Returns the Matplotlib axes."""
        from multigpu.notebook.plots import speedup

        return speedup(self._rows, self._weak, ax)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the frame as a .csv file."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(self._rows[0])
        writer.writerows([_as_text(cell) for cell in row.values()] for row in self._rows)
        with writing(Path(path), [".csv"], overwrite=overwrite) as file:
            file.write(text.getvalue().encode())

    def _summary(self) -> Any:
        columns = ["label", "seconds", "least", "most", "relative_speed", "speedup", "efficiency"]
        return self.to_frame()[columns].rename(
            columns={"label": f"{self._rows[0]['scaling']} scaling"}
        )

    def __repr__(self) -> str:
        return self._summary().to_string(index=False, na_rep="-", float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return self._summary().to_html(index=False, na_rep="-", float_format="{:.3g}".format)


def _as_text(cell: object) -> object:
    """A spreadsheet would take some text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
