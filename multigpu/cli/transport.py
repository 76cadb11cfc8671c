"""The doctor's trial of the communicator: checked collectives, and each link's kind and rate."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np

import multigpu as mg
from multigpu.backend.cuda.inventory import take_inventory
from multigpu.backend.protocol import Array, Backend
from multigpu.backend.reducing import all_true
from multigpu.cli.installation import Finding
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data import payload
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.formatting import in_bytes, per_second
from multigpu.runtime.monitoring.telemetry import named

_ROUTES = {"nccl": "by NCCL", "ipc": "by CUDA IPC", "ucx": "by UCX", "host": "through the host"}
_CHECKED_BYTES = 2**20
_TIMED_BYTES = {"cuda": 2**26, "cpu": 2**22}
_MOST_FOR_ALL_PAIRS = 8
_CORRUPTED = "data changed on its way; use one worker"


class Link(NamedTuple):
    """What the receiver saw of the transfers from one other rank."""

    sender: int
    route: str
    bytes_per_second: float
    intact: bool


class Report(NamedTuple):
    """What one rank saw."""

    wrong: list[str]
    """The collectives whose result was wrong."""
    moved: Counter[str]
    """The bytes that the collectives brought, by route."""
    links: list[Link]
    nccl_host: str
    """Ranks that differ in this are on different hosts, as far as NCCL knows."""
    peers: dict[str, str | None]
    """How this rank's GPU reaches the memory of each other visible GPU, by PCI bus id."""


def examine(cluster: mg.Cluster, devices: list[dict[str, str]]) -> list[Finding]:
    """Try the transport that a factorization on these workers would use."""
    protocol = devices[0]["address"].partition(":")[0].upper()
    if len(devices) == 1:
        return [Finding("transport", "ok", f"{protocol}; one worker sends nothing")]

    def build(plan: Plan) -> list[Report]:
        return plan.fetch(plan.finish(plan.loop(_trial, {d["address"]: () for d in devices})))

    reports = ClusterExecutor(workers_for(cluster, "doctor")).run("doctor", build)
    return [_collectives(protocol, reports), *_links(devices, reports)]


def _collectives(protocol: str, reports: list[Report]) -> Finding:
    if wrong := sorted({name for report in reports for name in report.wrong}):
        return Finding("transport", "failed", f"a wrong {' and '.join(wrong)}", _CORRUPTED)
    moved = sum((report.moved for report in reports), Counter[str]())
    routes = ", ".join(f"{in_bytes(moved[k])} {how}" for k, how in _ROUTES.items() if moved[k])
    detail = f"{protocol}; broadcasts and an all-reduce moved {routes}, and were exact"
    return Finding("transport", "ok", detail)


def _links(devices: list[dict[str, str]], reports: list[Report]) -> list[Finding]:
    findings = []
    for receiver, report in zip(devices, reports, strict=True):
        for link in report.links:
            sender, kind = devices[link.sender], _ROUTES[link.route]
            if link.route == "nccl":
                kind += " " + _medium(reports[link.sender], sender["device_id"], report)
            name = f"link {sender['worker']} to {receiver['worker']}"
            detail = f"{kind}, {per_second(link.bytes_per_second, 'B')}"
            if not link.intact:
                findings.append(Finding(name, "failed", detail, _CORRUPTED))
            elif link.route == "host" and receiver["backend"] == "cuda":
                fix = "start one worker for each GPU; workers that share one need a plain RMM pool"
                findings.append(Finding(name, "warning", detail, fix))
            else:
                findings.append(Finding(name, "ok", detail))
    return findings


def _medium(sender: Report, bus: str, receiver: Report) -> str:
    """Name the hardware between two GPUs, since NCCL has no call that tells its choice."""
    if sender.nccl_host != receiver.nccl_host:
        return "over the network"
    if bus not in receiver.peers:
        return "within the host"
    return f"over {receiver.peers[bus] or 'shared memory'}"


def pairs_to_time(size: int) -> list[tuple[int, int]]:
    """Return every pair of a few ranks, or the neighbours in a ring of many."""
    if size <= _MOST_FOR_ALL_PAIRS:
        return list(combinations(range(size), 2))
    return [(rank, (rank + 1) % size) for rank in range(size)]


@named("trial")
def _trial(backend: Backend, comm: Communicator) -> Report:
    before = payload.received.copy()
    wrong = _wrong_collectives(backend, comm)
    moved = payload.received - before
    timed = [_time_link(backend, comm, *pair) for pair in pairs_to_time(comm.size)]
    nccl_host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return Report(wrong, moved, list(filter(None, timed)), nccl_host, _peers(backend))


def _pattern(backend: Backend, nbytes: int, rank: int) -> Array:
    """Return whole numbers that differ from rank to rank, and whose sums are exact."""
    return backend.xp.arange(1, 1 + nbytes // 8, dtype=np.float64) * (rank + 1)


def _wrong_collectives(backend: Backend, comm: Communicator) -> list[str]:
    wrong = []
    for root in range(comm.size):
        x = comm.broadcast(_pattern(backend, _CHECKED_BYTES, comm.rank), root)
        if not all_true(x == _pattern(backend, _CHECKED_BYTES, root)):
            wrong.append("broadcast")
        comm.progress.report()
    x = comm.allreduce(_pattern(backend, _CHECKED_BYTES, comm.rank))
    if not all_true(x == _pattern(backend, _CHECKED_BYTES, 0) * sum(range(comm.size + 1))):
        wrong.append("all-reduce")
    return wrong


def _time_link(backend: Backend, comm: Communicator, sender: int, receiver: int) -> Link | None:
    """Send an array twice while the other ranks wait, since the first transfer opens the link."""
    nbytes = _TIMED_BYTES[backend.name]
    x = _pattern(backend, nbytes if comm.rank in (sender, receiver) else 0, comm.rank)
    sends = {receiver: x} if comm.rank == sender else {}
    receives = {sender: x} if comm.rank == receiver else {}
    # The payload of a message may be counted as soon as its sender has passed the barrier.
    before, seconds = payload.received.copy(), []
    for _ in range(2):
        backend.record().wait()
        comm.allreduce(np.zeros(1))  # This is a barrier.
        start = time.perf_counter()
        comm.exchange(sends, receives)
        backend.record().wait()
        seconds.append(time.perf_counter() - start)
        comm.progress.report()
    if not receives:
        return None
    ((route, _),) = (payload.received - before).most_common(1)
    intact = all_true(x == _pattern(backend, nbytes, sender))
    return Link(sender, route, nbytes / seconds[-1], intact)


def _peers(backend: Backend) -> dict[str, str | None]:
    if backend.name != "cuda" or not (inventory := take_inventory()):
        return {}
    own, peers = backend.describe()["id"], {}
    for pair, kind in inventory.links.items():
        one, other = (inventory.gpus[i].bus for i in pair)
        if own in (one, other):
            peers[other if own == one else one] = kind
    return peers
