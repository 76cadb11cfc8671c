"""A client's workers: who they are, where new work goes, and what is running on them."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import dask
from distributed import Client

from multigpu.backend.protocol import BackendName
from multigpu.errors import WorkerLostError
from multigpu.runtime.cluster import links, versions
from multigpu.runtime.cluster.plugin import BackendPlugin, ask
from multigpu.runtime.data import lending, loans
from multigpu.runtime.data.operands import positive_integer
from multigpu.runtime.data.payload import IpcError
from multigpu.runtime.execution.supervisor import ANNOTATION, MOVABLE, Supervisor
from multigpu.runtime.execution.watchdog import Watchdog
from multigpu.runtime.monitoring.activity import Activity
from multigpu.runtime.monitoring.metrics import gather_metrics

_ANSWER_SECONDS = 8
_RESTART_SECONDS = 60


class Answer(NamedTuple):
    value: Any
    asked: float
    received: float


class Choice(NamedTuple):
    """What `Cluster.using` has asked for."""

    names: Sequence[str]
    grid: tuple[int, int] | None


class Workers:
    """A client's workers, each with a backend, and the watchdog for waiting on them."""

    def __init__(self, client: Client, plugin: BackendPlugin, stall_timeout: float) -> None:
        if client.asynchronous:
            raise ValueError("multigpu needs a synchronous Client; leave out asynchronous=True")
        self.client = client
        self.watchdog = Watchdog(client, stall_timeout, self._note_error)
        self.activity = Activity()
        self.holders, self.closings = 0, 0
        """How many `Cluster`s are open on these workers, and how often that has fallen to zero."""
        self.chosen: ContextVar[Choice | None] = ContextVar("chosen", default=None)
        self.known: dict[str, dict[str, Any]] = {}
        """Each worker's identity, by address. Its `domain` names what its GPU's NVLink joins."""
        self.near: set[str] = set()
        """The addresses of those that can take a `Loan` from this process."""
        self._links_are_stale = False
        self._capacities: dict[str, int] = {}
        self._lock = threading.Lock()
        self.losses = 0
        """How often a worker, or an IPC link between two, has been lost. A loss allows a retry."""
        self._checked = self.addresses()
        # Versions are checked first, because a plugin fails obscurely where multigpu is missing.
        versions.check(client, self.watchdog, sorted(self._checked))
        self.watchdog.call(lambda: client.register_plugin(Supervisor()))
        self.watchdog.call(lambda: client.register_plugin(plugin))
        client.multigpu_workers = self

    def _note_error(self, error: BaseException) -> None:
        """After a failure of IPC, have the next plan link the workers afresh."""
        if isinstance(error, IpcError):
            self._links_are_stale = True
            self.losses += 1

    def run(self, function: Callable[..., Any], *args: object, on: Sequence[str]) -> dict[str, Any]:
        return self.watchdog.call(
            lambda: self.client.run(function, *args, workers=list(on)), needs=on
        )

    def run_where_possible(self, function: Callable[..., Any], *args: object) -> dict[str, Answer]:
        """Call `function` on every worker, and return the answers that arrive within seconds."""

        async def one(address: str) -> Answer:
            asked, call = time.time(), self.client.run(function, *args, workers=[address])
            answer = await asyncio.wait_for(call, _ANSWER_SECONDS)
            return Answer(answer[address], asked, time.time())

        addresses = sorted(self.addresses())
        answers = self.watchdog.call(
            lambda: asyncio.gather(*map(one, addresses), return_exceptions=True)
        )
        return {a: x for a, x in zip(addresses, answers, strict=True) if isinstance(x, Answer)}

    def metrics(self) -> dict[str, dict[str, Any]]:
        return self.watchdog.ask_scheduler(gather_metrics)

    def addresses(self) -> set[str]:
        return set(self.watchdog.call(self.client.nthreads))

    def roster(self) -> list[dict[str, Any]]:
        """Return every worker's identity, ordered by name. Waits until there is a worker."""
        deadline = time.monotonic() + self.watchdog.patience
        while True:
            while not (addresses := self.addresses()):
                if time.monotonic() > deadline:
                    raise WorkerLostError(
                        "the cluster has no workers; start some, or see their logs"
                    )
                time.sleep(0.1)
            try:
                with self._lock:
                    if addresses != set(self.known) or self._links_are_stale:
                        known = self._meet(sorted(addresses))
                        self.losses += bool(self.known.keys() - addresses)
                        self.known = known
                    return sorted(
                        self.known.values(), key=lambda w: (len(w["worker"]), w["worker"])
                    )
            except WorkerLostError:
                if not self.has_lost_any_of(addresses):
                    raise

    def has_lost_any_of(self, addresses: set[str]) -> bool:
        time.sleep(0.2)  # The client may notice a broken connection before the scheduler does.
        return bool(addresses - self.addresses())

    def _meet(self, addresses: list[str]) -> dict[str, dict[str, Any]]:
        if not self._checked.issuperset(addresses):
            versions.check(self.client, self.watchdog, addresses)
            self._checked = set(addresses)
        known = self.run(ask, "identity", on=addresses)
        has = {f"worker {address}": worker["backend"] for address, worker in known.items()}
        if len(backends := set(has.values())) > 1:
            raise ValueError(
                f"the workers' backends differ: {versions.listing(has)}; "
                "start all of them with Dask-CUDA, or none"
            )
        if backends == {"cuda"}:
            links.link(lambda function, *args: self.run(function, *args, on=addresses))
        self._links_are_stale = False
        for address, domain in self.run(ask, "nvlink_domain", on=addresses).items():
            known[address]["domain"] = domain
        if lending.IS_POSSIBLE:
            near = self.run(loans.is_near, lending.lender().address, on=addresses)
            self.near = set(filter(near.get, near))
        budgets = self.run(ask, "memory_budget", on=addresses)
        self._capacities.update({address: budget.capacity for address, budget in budgets.items()})
        return known

    def capacity(self, addresses: Sequence[str]) -> int:
        return min(self._capacities[address] for address in addresses)

    @property
    def backend(self) -> BackendName:
        return next(iter(self.known.values() or self.roster()))["backend"]

    @contextmanager
    def using(self, workers: int, grid: object = None) -> Iterator[None]:
        roster = self.roster()
        if positive_integer("workers", workers) > len(roster):
            raise ValueError(f"cannot use {workers} workers: the cluster has {len(roster)}")
        names = [worker["worker"] for worker in roster[:workers]]
        token = self.chosen.set(Choice(names, None if grid is None else _checked(grid, workers)))
        addresses = [worker["address"] for worker in roster[:workers]]
        try:
            with dask.annotate(workers=addresses, **{ANNOTATION: MOVABLE}):
                yield
        finally:
            self.chosen.reset(token)

    def placement(self) -> list[str]:
        """Return the addresses of the workers that new work goes to."""
        roster, chosen = self.roster(), self.chosen.get()
        in_use = [w for w in roster if chosen is None or w["worker"] in chosen.names]
        if chosen and chosen.grid and len(in_use) < len(chosen.names):
            return self._fill(chosen.names)
        return [w["address"] for w in in_use or roster[: len(chosen.names if chosen else ())]]

    def _fill(self, names: Sequence[str]) -> list[str]:
        """Wait until restarted workers, or others, can fill every place of the chosen grid."""
        deadline = time.monotonic() + min(self.watchdog.patience, _RESTART_SECONDS)
        while len(roster := self.roster()) < len(names):
            if time.monotonic() > deadline:
                raise WorkerLostError(
                    f"the grid needs {len(names)} workers, and {len(roster)} are left; "
                    "restart the others, or leave out grid="
                )
            time.sleep(0.1)
        first = sorted(roster, key=lambda worker: worker["worker"] not in names)[: len(names)]
        return [worker["address"] for worker in roster if worker in first]


def _checked(grid: object, workers: int) -> tuple[int, int]:
    if not isinstance(grid, tuple | list) or len(grid) != 2:
        raise ValueError(f"grid must be a pair (rows, columns) of workers, not {grid!r}")
    p, q = (positive_integer("each side of grid", side) for side in grid)
    if p * q != workers:
        raise ValueError(f"a grid of {p} x {q} needs {p * q} workers, not {workers}")
    return p, q
