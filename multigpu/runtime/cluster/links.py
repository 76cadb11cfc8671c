"""Finding out which GPU workers can read each other's memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distributed.comm import get_address_host

from multigpu.backend.select import cuda_backend
from multigpu.runtime.data import payload


def link(run: Callable[..., dict[str, Any]]) -> None:
    """Try each pair of workers on a host with a known buffer. `run` calls a function on them all.

    A sender learns only its recipient's host, so it uses IPC where that whole host can read it.
    """
    probes = run(_offer)
    readable = run(_try, probes)
    hosts = {}
    for sender in probes:
        host = get_address_host(sender)
        neighbours = [w for w in readable if get_address_host(w) == host and w != sender]
        if neighbours and all(sender in readable[worker] for worker in neighbours):
            hosts[sender] = host
    run(_allow, hosts)


def _offer() -> Any:
    ipc = cuda_backend().ipc
    return ipc and ipc.probe()


def _try(probes: dict[str, Any], dask_worker: Any) -> list[str]:
    ipc, here = cuda_backend().ipc, dask_worker.address
    if ipc is None:
        return []
    ipc.keep_only({probe.issuer for probe in probes.values() if probe})
    return [
        sender
        for sender, probe in probes.items()
        if probe and sender != here and get_address_host(sender) == get_address_host(here)
        if ipc.can_read(probe)
    ]


def _allow(hosts: dict[str, str], dask_worker: Any) -> None:
    allowed = {hosts[dask_worker.address]} if dask_worker.address in hosts else set()
    payload.ipc_hosts.intersection_update(allowed)
    payload.ipc_hosts.update(allowed)
