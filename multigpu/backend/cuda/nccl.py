"""One NCCL communicator, whose collectives are queued on the current stream.

It is non-blocking, because NCCL allows an abort only while no call is inside the communicator.
Every call returns at once under a lock, and whoever waits for it polls outside that lock.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import cupy
import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import WorkerLostError

try:
    from nccl.bindings import nccl
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "work across GPUs needs nccl4py; install multigpu's cuda12 or cuda13 extra again, or use "
        "one worker"
    ) from missing

MOST_CTAS = 16
"""A collective holds this many multiprocessors at most, which products beside it then lack."""
_SPINNING_SECONDS = 2e-3
_BYTES = nccl.DataType.Uint8
_NUMBERS = {"f": nccl.DataType.Float32, "d": nccl.DataType.Float64, "l": nccl.DataType.Int64}


def unique_id() -> bytes:
    return bytes(nccl.get_unique_id())


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except nccl.NCCLError as error:
        raise _failed(error) from None


def _failed(reason: object) -> WorkerLostError:
    return WorkerLostError(f"NCCL failed ({reason}); NCCL_DEBUG=WARN on the workers says more")


class Connection:
    """It is ready once `settle` has returned, which takes all `size` ranks."""

    def __init__(self, name: bytes, rank: int, size: int, *, blocking: bool = False) -> None:
        """A `blocking` one is for a library, which would take "in progress" for an error."""
        self.name, self.aborted = name, False
        self._device, self._lock = cupy.cuda.runtime.getDevice(), threading.Lock()
        self._id, self._config = bytearray(name), nccl.Config()
        if blocking:
            self._config.blocking = 1
        else:
            self._config.blocking, self._config.max_ctas = 0, MOST_CTAS
        with _explained():
            self._handle = nccl.comm_init_rank_scalable(size, rank, 1, self._id, self._config.ptr)

    @property
    def address(self) -> int:
        return int(self._handle.handle)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock, _explained():
            if self.aborted:
                raise WorkerLostError("NCCL was stopped; run the operation again")
            yield

    @contextmanager
    def _launching(self) -> Iterator[int]:
        """Yields the current stream, and returns once the collective is queued on it."""
        with self._calling():
            yield cupy.cuda.get_current_stream().ptr
        self.settle()

    def is_busy(self) -> bool:
        """Whether the last call is still under way. Raises if NCCL has met an error."""
        with self._calling():
            state = nccl.Result(nccl.comm_get_async_error(self._handle))
        if state not in (nccl.Result.Success, nccl.Result.InProgress):
            raise _failed(state.name)
        return bool(state == nccl.Result.InProgress)

    def settle(self) -> None:
        start = time.monotonic()
        while self.is_busy():
            if time.monotonic() - start > _SPINNING_SECONDS:
                time.sleep(_SPINNING_SECONDS / 4)

    def broadcast(self, x: Array, root: int) -> None:
        with self._launching() as stream:
            nccl.broadcast(x.data.ptr, x.data.ptr, x.nbytes, _BYTES, root, self._handle, stream)

    def allreduce(self, x: Array, *, largest: bool) -> None:
        real = np.finfo(x.dtype).dtype if x.dtype.kind == "c" else x.dtype
        how = _NUMBERS[real.char], nccl.RedOp.Max if largest else nccl.RedOp.Sum
        count = x.nbytes // real.itemsize
        with self._launching() as stream:
            nccl.all_reduce(x.data.ptr, x.data.ptr, count, *how, self._handle, stream)

    def allgather(self, x: Array, out: Array) -> None:
        with self._launching() as stream:
            nccl.all_gather(x.data.ptr, out.data.ptr, x.nbytes, _BYTES, self._handle, stream)

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        with self._launching() as stream:
            nccl.group_start()
            try:
                for move, arrays in ((nccl.send, sends), (nccl.recv, receives)):
                    for peer, x in arrays.items():
                        move(x.data.ptr, x.nbytes, _BYTES, peer, self._handle, stream)
            finally:
                nccl.group_end()

    def abort(self) -> None:
        """End its kernels, and with them any wait for them. Any thread may call this."""
        with self._lock:
            if not self.aborted:
                self.aborted = True
                with cupy.cuda.Device(self._device):
                    nccl.comm_abort(self._handle)
