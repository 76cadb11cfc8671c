"""The one long task that each worker runs for a loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from distributed import get_worker
from distributed.core import Status

from multigpu.backend.protocol import Backend
from multigpu.runtime.cluster.plugin import plugin_of
from multigpu.runtime.comm import nccl as nccl_group
from multigpu.runtime.comm.communicator import MailGroup
from multigpu.runtime.monitoring.telemetry import Label


class Seat(NamedTuple):
    label: Label
    job: str
    addresses: tuple[str, ...]
    rank: int
    patience: float
    shares_gpu: bool


def loop(backend: Backend, seat: Seat, function: Callable[..., Any], *args: object) -> Any:
    """``function(backend, group, *args)``, which stops when a peer fails or nobody wants it."""
    worker = get_worker()
    plugin, key, size = plugin_of(worker), worker.get_current_task(), len(seat.addresses)

    def is_wanted() -> bool:
        state = getattr(worker.state.tasks.get(key), "state", None)
        return state == "executing" and worker.status in (Status.running, Status.paused)

    kind = MailGroup
    if backend.name == "cuda" and size > 1:
        nccl_group.configure(worker.address, shares_gpu=seat.shares_gpu)
        kind = nccl_group.NcclGroup
    box = plugin.post_office.box(seat.job)
    show = partial(plugin.recorder.report, seat.label)
    group = kind(box, seat.rank, size, seat.patience, is_wanted, show)
    box.open(worker, seat.job, seat.addresses, seat.rank)
    try:
        # On a stream of its own, so that the worker's transfers never queue behind a peer.
        with backend.lane(None, after=(), uses=args) as end, group.joined():
            result = function(backend, group, *args)
        end.wait()
    except BaseException as error:
        box.close(error)
        raise
    box.close(None)
    return result
