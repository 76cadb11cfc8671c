"""The one long task that each worker runs when all of them work together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from distributed import get_worker

from multigpu.backend.protocol import Backend
from multigpu.errors import WorkerLostError, is_agreed
from multigpu.runtime.cluster.plugin import plugin_of
from multigpu.runtime.comm import nccl_environment
from multigpu.runtime.comm.communicator import Communicator, Transport
from multigpu.runtime.comm.messages import MessageTransport
from multigpu.runtime.comm.nccl import NcclTransport
from multigpu.runtime.dask_compat import is_wanted
from multigpu.runtime.monitoring.progress import Progress
from multigpu.runtime.monitoring.telemetry import Label, named


class Rank(NamedTuple):
    """A worker's place in a run."""

    label: Label
    job: str
    addresses: tuple[str, ...]
    number: int
    patience: float
    by_nccl: bool
    shares_gpu: bool


@named("loop")
def loop(backend: Backend, rank: Rank, function: Callable[..., Any], *args: object) -> Any:
    """Call ``function(backend, communicator, *args)``, until a peer fails or nobody wants it."""
    worker, members = get_worker(), tuple(range(len(rank.addresses)))
    plugin, key = plugin_of(worker), worker.get_current_task()
    box, post = plugin.channel.open(rank.job, rank.addresses, rank.number)

    def must_stop() -> BaseException | None:
        if box.error or is_wanted(worker, key):
            return box.error
        return WorkerLostError("the run was called off; run the operation again")

    def tell_peers(error: BaseException) -> None:
        """They raise it too, so that the caller sees the cause whichever rank reports first."""
        for peer in members:
            if peer != rank.number and not (box.closed or is_agreed(error)):
                with suppress(Exception):  # It may not pickle, and the client then stops them.
                    post(peer, "error", error)
        box.close()

    patience = rank.patience if len(members) > 1 else float("inf")
    progress = Progress(plugin.recorder, rank.label, rank.addresses, must_stop, patience)
    transport: Transport
    transport = messages = MessageTransport(backend, rank.number, box, post, progress)
    try:
        with ExitStack() as stack:
            if len(members) > 1:
                # On a stream of its own, the worker's other transfers never queue behind a peer.
                stack.enter_context(backend.stream("main"))
            if rank.by_nccl:
                nccl_environment.configure(worker.address, shares_gpu=rank.shares_gpu)
                transport = NcclTransport(backend, rank.addresses, rank.number, messages, progress)
                stack.enter_context(transport.joined(tell_peers))
            result = function(
                backend, Communicator(transport, members, rank.number, progress), *args
            )
        backend.synchronize()
        return result
    except BaseException as error:
        tell_peers(error)
        raise
    finally:
        box.close()
