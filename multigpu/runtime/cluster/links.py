"""Finding out which GPU workers can read each other's memory by CUDA IPC."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import Worker
from distributed.comm import get_address_host

from multigpu.backend.select import cuda_backend
from multigpu.runtime.data import payload
from multigpu.runtime.monitoring.warning import warn


class _Reading(NamedTuple):
    readable: list[str]
    """The workers whose probes this one has read."""
    failed: list[str]
    """The workers with whom a transfer has failed, although their probes had been read."""


def link(run: Callable[..., dict[str, Any]]) -> None:
    """Try each pair of workers on a host with a known buffer, and allow IPC where it works.

    `run` calls a function on all the workers. After a failed transfer nobody knows which end was
    at fault, so the sender sends and the receiver receives through the host from then on.
    """
    readings: dict[str, _Reading] = run(_try, run(_offer))
    failed = {sender for reading in readings.values() for sender in reading.failed}
    readers: dict[str, list[str]] = {sender: [] for sender in readings}
    for reader, reading in readings.items():
        for sender in () if reading.failed else set(reading.readable) - failed:
            readers[sender].append(reader)
    run(_allow, readers)
    if failed:
        warn(
            f"CUDA IPC from worker {', '.join(sorted(failed))} has failed, so its data now goes "
            "through the host, which is slower; restart the workers to try it again"
        )


def _offer() -> Any:
    ipc = cuda_backend().ipc
    return ipc and ipc.probe()


def _try(probes: dict[str, Any], dask_worker: Worker) -> _Reading:
    ipc, here = cuda_backend().ipc, dask_worker.address
    if ipc is None:
        return _Reading([], [])
    ipc.keep_only({probe.issuer for probe in probes.values() if probe})
    nearby = {
        sender: probe
        for sender, probe in probes.items()
        if probe and sender != here and get_address_host(sender) == get_address_host(here)
    }
    failed = [sender for sender, probe in nearby.items() if probe.issuer in ipc.failed_issuers]
    return _Reading([sender for sender, probe in nearby.items() if ipc.can_read(probe)], failed)


def _allow(readers: dict[str, list[str]], dask_worker: Worker) -> None:
    allowed = readers[dask_worker.address]
    payload.ipc_readers.intersection_update(allowed)
    payload.ipc_readers.update(allowed)
