"""Sums and exchanges between GPUs, queued on the current stream."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import WorkerLostError

_GRACE_SECONDS = 1


def _library() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise RuntimeError(
            "solving across GPU workers needs NCCL; install multigpu's cuda12 or cuda13 extra "
            "again, or use one worker"
        )
    return nccl


def unique_id() -> Any:
    return _library().get_unique_id()


class Communicator:
    """Making one waits for all `size` ranks."""

    def __init__(self, device: int, name: Any, rank: int, size: int) -> None:
        self.name, self._device, self._nccl = name, device, _library()
        self.place = rank, size
        self._lock, self.aborted = threading.RLock(), False
        with self._calling(), cupy.cuda.Device(device):
            self._ranks = self._nccl.NcclCommunicator(size, name, rank)

    @contextmanager
    def _calling(self) -> Iterator[int]:
        with self._lock:
            if self.aborted:
                raise WorkerLostError("NCCL was stopped; run the operation again")
            try:
                yield cupy.cuda.get_current_stream().ptr
            except self._nccl.NcclError as error:
                raise WorkerLostError(
                    f"NCCL failed ({error}); NCCL_DEBUG=WARN on the workers says more"
                ) from None

    def reduce(self, x: Array, *, largest: bool) -> None:
        nccl, real = self._nccl, np.finfo(x.dtype).dtype
        kind = nccl.NCCL_FLOAT64 if real.itemsize == 8 else nccl.NCCL_FLOAT32
        count, op = x.nbytes // real.itemsize, nccl.NCCL_MAX if largest else nccl.NCCL_SUM
        with self._calling() as stream:
            self._ranks.allReduce(x.data.ptr, x.data.ptr, count, kind, op, stream)

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        with self._calling() as stream:
            self._nccl.groupStart()
            try:
                for move, arrays in ((self._ranks.send, sends), (self._ranks.recv, receives)):
                    for peer, x in arrays.items():
                        move(x.data.ptr, x.nbytes, self._nccl.NCCL_UINT8, peer, stream)
            finally:
                self._nccl.groupEnd()

    def check(self) -> None:
        """Raise if NCCL has met an error. Safe on any thread."""
        if self._lock.acquire(blocking=False):  # its holder may be waiting for a dead peer
            try:
                with self._calling():
                    self._ranks.check_async_error()
            finally:
                self._lock.release()

    def abort(self) -> None:
        """End its kernels, and with them any wait for them. Safe on any thread."""
        was_aborted, self.aborted = self.aborted, True
        if not was_aborted:
            # A call that does not return soon is itself waiting for a peer.
            if self._lock.acquire(timeout=_GRACE_SECONDS):
                self._lock.release()
            with cupy.cuda.Device(self._device):
                self._ranks.abort()
