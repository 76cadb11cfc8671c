"""A running cluster as this package sees it, and which one is current."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, Self

import dask
from distributed import Client, default_client, futures_of

from multigpu.backend.protocol import BackendName
from multigpu.errors import WorkerLostError
from multigpu.runtime import links
from multigpu.runtime.activity import Activity, Operation, current
from multigpu.runtime.facts import Facts, describe_devices, in_bytes
from multigpu.runtime.operands import is_dask, positive_integer
from multigpu.runtime.plugin import BackendPlugin, ask
from multigpu.runtime.progress_bar import progress_bar
from multigpu.runtime.supervisor import ANNOTATION, MOVABLE, Supervisor
from multigpu.runtime.vitals import gather_vitals
from multigpu.runtime.watchdog import Watchdog

STALL_TIMEOUT = 300.0


class Workers:
    """A client's workers, each with a backend, and the watchdog for waiting on them."""

    def __init__(self, client: Client, plugin: BackendPlugin, stall_timeout: float) -> None:
        if client.asynchronous:
            raise ValueError("multigpu needs a synchronous Client; leave out asynchronous=True")
        self.client = client
        self.watchdog = Watchdog(client, stall_timeout)
        self.activity = Activity()
        self.chosen: ContextVar[Sequence[str] | None] = ContextVar("chosen", default=None)
        self.known: dict[str, dict[str, Any]] = {}
        self._capacities: dict[str, int] = {}
        self._lock = threading.Lock()
        self.watchdog.call(lambda: client.register_plugin(Supervisor()))
        self.watchdog.call(lambda: client.register_plugin(plugin))
        client.multigpu_workers = self

    def run(self, function: Callable[..., Any], *args: object, on: Sequence[str]) -> dict[str, Any]:
        return self.watchdog.call(lambda: self.client.run(function, *args, workers=list(on)))

    def vitals(self) -> dict[str, dict[str, Any]]:
        return self.watchdog.ask_scheduler(gather_vitals)

    @contextmanager
    def operation(self, name: str, flops: float) -> Iterator[Operation | None]:
        """A new operation, or None inside another, of which this is then a step."""
        if current.get():
            yield None
            return
        with self.activity.begin(name, flops) as operation, progress_bar(operation, self.vitals):
            yield operation

    def addresses(self) -> set[str]:
        return set(self.watchdog.call(self.client.nthreads))

    def roster(self) -> list[dict[str, Any]]:
        """Every worker's identity, in the order of their names. Waits for there to be one."""
        deadline = time.monotonic() + self.watchdog.patience
        while not (addresses := self.addresses()):
            if time.monotonic() > deadline:
                raise WorkerLostError("the cluster has no workers; start some, or see their logs")
            time.sleep(0.1)
        with self._lock:
            if addresses != set(self.known):
                self.known = self._meet(sorted(addresses))
            return sorted(self.known.values(), key=lambda w: (len(w["worker"]), w["worker"]))

    def _meet(self, addresses: list[str]) -> dict[str, dict[str, Any]]:
        known = self.run(ask, "identity", on=addresses)
        backends = {worker["backend"] for worker in known.values()}
        if len(backends) > 1:
            raise ValueError("the cluster mixes Dask-CUDA workers with others; use one kind")
        if backends == {"cuda"}:
            links.link(lambda function, *args: self.run(function, *args, on=addresses))
        rooms = self.run(ask, "room", on=addresses)
        self._capacities.update({address: room.capacity for address, room in rooms.items()})
        return known

    def capacity(self, addresses: Sequence[str]) -> int:
        return min(self._capacities[address] for address in addresses)

    @property
    def backend(self) -> BackendName:
        return next(iter(self.known.values() or self.roster()))["backend"]

    def placement(self) -> list[str]:
        """The addresses of the workers that new work goes to."""
        roster, chosen = self.roster(), self.chosen.get()
        in_use = [worker for worker in roster if chosen is None or worker["worker"] in chosen]
        return [worker["address"] for worker in in_use or roster[: len(chosen or ())]]


class Cluster:
    """Workers that `start` made or `connect` found. Leaving its ``with`` block closes it."""

    def __init__(self, workers: Workers, owned: Sequence[Any]) -> None:
        self._workers, self._owned = workers, list(owned)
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
        return [dict(worker) for worker in self._workers.roster()]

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
    def using(self, workers: int) -> Iterator[Self]:
        """Place the work that starts inside the block on the first `workers` workers only."""
        roster = self._workers.roster()
        if positive_integer("workers", workers) > len(roster):
            raise ValueError(f"cannot use {workers} workers: the cluster has {len(roster)}")
        token = self._workers.chosen.set([worker["worker"] for worker in roster[:workers]])
        addresses = [worker["address"] for worker in roster[:workers]]
        try:
            with dask.annotate(workers=addresses, **{ANNOTATION: MOVABLE}):
                yield self
        finally:
            self._workers.chosen.reset(token)

    def close(self) -> None:
        """Stop what `start` started and disconnect what `connect` connected, and nothing else."""
        global _latest
        if _latest and _latest[0] is self._workers:
            _latest = None
        while self._owned:
            self._owned.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _facts(self) -> Facts:
        title = "multigpu.Cluster"
        if self.client.status != "running":
            return Facts(title, {"state": "closed"})
        workers = self._workers.vitals().values()
        if not workers:
            return Facts(title, {"workers": "none"})
        rows = {"workers": describe_devices(self.devices), "backend": self.backend}
        if all("used" in worker for worker in workers):
            used, limit = (sum(worker[name] for worker in workers) for name in ("used", "limit"))
            rows["memory"] = f"{in_bytes(used)} in use, of {in_bytes(limit)}"
        return Facts(title, rows)

    def __repr__(self) -> str:
        return self._facts().text()

    def _repr_html_(self) -> str:
        return self._facts().html()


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


def workers_of(client: Client) -> Workers:
    known = getattr(client, "multigpu_workers", None)
    return known or Workers(client, BackendPlugin(), STALL_TIMEOUT)


def current_workers(*operands: object) -> Workers | None:
    """The latest cluster, unless Dask has had a newer default client since."""
    default = _default_client()
    if _latest and _latest[1] is default and _latest[0].client.status == "running":
        return _latest[0]
    if default:
        return workers_of(default)
    if futures_of([x for x in operands if is_dask(x)]):
        raise WorkerLostError(
            "this array was on a cluster that has closed; call mg.to_numpy before closing it"
        )
    return None


def gpu_cluster_is_up() -> bool:
    """As far as is known, without asking any worker."""
    client = _latest[0].client if _latest else _default_client()
    workers = getattr(client, "multigpu_workers", None)
    if workers is None or workers.client.status != "running":
        return False
    return any(worker["backend"] == "cuda" for worker in workers.known.values())
