"""A running cluster as callers see it, and which one is current."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

from distributed import Client, default_client, futures_of

from multigpu.backend.protocol import BackendName
from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster.plugin import BackendPlugin, ask
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.monitoring.formatting import Described, Facts, describe_devices, in_bytes

STALL_TIMEOUT = 300.0
_DEVICE_KEYS = "worker", "address", "host", "backend", "device", "device_id"

before_closing: list[Callable[[Workers], None]] = []
"""Each open trace adds a function here, which saves the workers' records before they close."""


class Cluster(Described):
    """Workers that `start` made or `connect` found. Leaving its ``with`` block closes it."""

    def __init__(self, workers: Workers, owned: Sequence[Any]) -> None:
        self._workers, self._owned = workers, list(owned)
        self._open = True
        workers.holders += 1
        global _latest
        _latest = workers, _default_client()

    @property
    def client(self) -> Client:
        """The `distributed.Client`."""
        return self._workers.client

    @property
    def backend(self) -> BackendName:
        """``"cuda"`` or ``"cpu"``."""
        return self._workers.backend

    @property
    def devices(self) -> list[dict[str, str]]:
        """For each worker: `worker` (its name), `address`, `host`, `backend`, `device` and
        `device_id`. Workers with the same `host` and `device_id` share a device."""
        return [{key: worker[key] for key in _DEVICE_KEYS} for worker in self._workers.roster()]

    def snapshot(self) -> dict[str, Any]:
        """The workers' state and their recent tasks, as data that JSON can hold.

        docs/clusters.md lists the keys. Later releases only add to them.
        """
        addresses = [worker["address"] for worker in self._workers.roster()]
        reports = self._workers.run(ask, "report", on=addresses)
        tasks = [task for _, some in reports.values() for task in some]
        return {
            "time": time.time(),
            "backend": self.backend,
            "workers": [reports[address][0] for address in addresses],
            "tasks": sorted(tasks, key=lambda task: task["started"]),
        }

    @contextmanager
    def using(self, workers: int, *, grid: tuple[int, int] | None = None) -> Iterator[Self]:
        """Place the work that starts inside the block on the first `workers` workers only.

        With `grid`, a pair (p, q) whose product is `workers`, dense work spreads every matrix over
        that many rows and columns of workers, however small it is.
        """
        with self._workers.using(workers, grid):
            yield self

    def close(self) -> None:
        """Stop what `start` started and disconnect what `connect` connected, and nothing else."""
        global _latest
        if _latest and _latest[0] is self._workers:
            _latest = None
        if self._open:
            for hook in list(before_closing):
                hook(self._workers)
            self._open, self._workers.holders = False, self._workers.holders - 1
            self._workers.closings += not self._workers.holders
        while self._owned:
            self._owned.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _facts(self) -> Facts:
        title = "multigpu.Cluster"
        if not dask_compat.is_running(self.client):
            return Facts(title, {"state": "closed"})
        try:
            metrics = self._workers.metrics()
        except (WorkerLostError, OSError):
            return Facts(title, {"state": "no answer from the scheduler"})
        # The scheduler's metrics and the cached identities need no answer from a frozen worker.
        known = [
            {**self._workers.known.get(address, {}), **own} for address, own in metrics.items()
        ]
        if not known or not all("device" in worker for worker in known):
            return Facts(title, {"workers": str(len(known))})
        rows = {"hardware": describe_devices(known), "backend": known[0]["backend"]}
        if all("used" in worker for worker in known):
            used, limit = (sum(worker[name] for worker in known) for name in ("used", "limit"))
            rows["memory"] = f"{in_bytes(used)} in use, of {in_bytes(limit)}"
        return Facts(title, rows)


_latest: tuple[Workers, Client | None] | None = None
"""The cluster that was last started or connected, and Dask's default client at that time."""


def _default_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def check_stall_timeout(seconds: object) -> float:
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ValueError(f"stall_timeout must be a positive number of seconds, not {seconds!r}")
    return float(seconds)


def workers_of(client: Client, stall_timeout: float = STALL_TIMEOUT) -> Workers:
    known = getattr(client, "multigpu_workers", None)
    return known or Workers(client, BackendPlugin(), stall_timeout)


def current_workers(*operands: object) -> Workers | None:
    """Return the latest cluster's workers, or those of Dask's default client if that is newer."""
    default = _default_client()
    if _latest and _latest[1] is default and dask_compat.is_running(_latest[0].client):
        return _latest[0]
    if default:
        return workers_of(default)
    if futures_of([x for x in operands if is_dask(x)]):
        raise WorkerLostError(
            "this array was on a cluster that has closed; call mg.to_numpy before closing it"
        )
    return None


def workers_for(cluster: object, user: str) -> Workers:
    """Return the workers of a `Cluster`, or for None the current ones. Errors name `user`."""
    if isinstance(cluster, Cluster):
        return cluster._workers
    if cluster is not None:
        raise TypeError(f"{user} takes what mg.start or mg.connect returned, not {cluster!r}")
    if not (team := current_workers()):
        raise ValueError(f"{user} needs a cluster; call mg.start or mg.connect first")
    return team


def gpu_cluster_is_up() -> bool:
    """Return whether the current cluster is known to have GPU workers, without asking them."""
    client = _latest[0].client if _latest else _default_client()
    workers = getattr(client, "multigpu_workers", None)
    if workers is None or not dask_compat.is_running(workers.client):
        return False
    return any(worker["backend"] == "cuda" for worker in workers.known.values())
