"""Ranks on GPU workers, whose arrays go by NCCL while the mail watches over them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psutil
from distributed.comm import get_address_host

from multigpu.backend.protocol import Array
from multigpu.backend.select import cuda_backend
from multigpu.errors import WorkerLostError
from multigpu.runtime.comm.communicator import POLL_SECONDS, MailGroup

if TYPE_CHECKING:
    from multigpu.backend.cuda.nccl import Communicator

_MAIL_SECONDS = 0.2
_kept: list[Communicator] = []
"""The latest, which takes seconds to make."""


def configure(address: str, *, shares_gpu: bool) -> None:
    """NCCL reads its environment once, at its first use. What the user has set stays."""
    host = get_address_host(address)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in entries):
            # Left alone, it would listen on the network while Dask keeps to loopback.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # a further port
    if shares_gpu:  # it refuses two ranks on one GPU, unless they seem to be on different hosts
        os.environ.setdefault("NCCL_HOSTID", address)


def disconnect() -> None:
    while _kept:
        _kept.pop().abort()


class NcclGroup(MailGroup):
    @contextmanager
    def joined(self) -> Iterator[None]:
        self._nccl, self._failure = self._connect(), list[Exception]()
        over = threading.Event()
        sentinel = threading.Thread(target=self._watch, args=(over,), daemon=True)
        sentinel.start()
        try:
            yield
            cuda_backend().xp.cuda.get_current_stream().synchronize()
            if self._failure:  # then kernels were cut short, and the result means nothing
                raise self._failure[0]
        except BaseException as error:
            cause = self._cause(error)
            self._box.close(cause)  # before the peers see the connection break
            self._nccl.abort()
            raise cause from None
        finally:
            over.set()
            sentinel.join()

    def _cause(self, error: BaseException) -> BaseException:
        """A peer's own error, if there is one, explains whatever NCCL has noticed."""
        error = next(iter(self._failure), error)
        if isinstance(error, WorkerLostError) and not self._box.error:
            time.sleep(_MAIL_SECONDS)
        return self._box.error or error

    def _connect(self) -> Communicator:
        from multigpu.backend.cuda import nccl

        usable = _kept and not _kept[0].aborted and _kept[0].place == (self.rank, self.size)
        names = self.gather(_kept[0].name if usable else None)
        if names[0] and names.count(names[0]) == self.size:
            return _kept[0]
        disconnect()
        name = self.gather(None if self.rank else nccl.unique_id())[0]
        made, device = Future["Communicator"](), cuda_backend().device

        def make() -> None:
            try:
                made.set_result(nccl.Communicator(device, name, self.rank, self.size))
            except Exception as error:
                made.set_exception(error)

        # Nothing can interrupt it if a peer dies now, so it gets a thread that can be left behind.
        threading.Thread(target=make, daemon=True).start()
        try:
            while not wait([made], POLL_SECONDS).done:
                self.check()
        except BaseException:
            made.add_done_callback(lambda late: None if late.exception() else late.result().abort())
            raise
        _kept.append(made.result())
        return _kept[0]

    def _watch(self, over: threading.Event) -> None:
        """The task's own thread may be stuck behind a kernel that waits for a dead peer."""
        try:
            while not over.wait(POLL_SECONDS):
                self.check()
                self._nccl.check()
        except Exception as error:
            self._failure.append(error)
            self._nccl.abort()

    def reduce(self, x: Array, *, largest: bool = False) -> Array:
        self._nccl.reduce(x, largest=largest)
        return x

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        if sends or receives:
            self._nccl.exchange(sends, receives)
