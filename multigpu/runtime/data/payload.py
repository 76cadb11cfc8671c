"""Values of our own that Dask stores, spills and sends between workers.

A payload is pickled, except that its device arrays take the best way open to them: a CUDA IPC
ticket to a worker that can read it, device frames over UCX, or else a copy through the host.
"""

from __future__ import annotations

import io
import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize

from multigpu.backend.protocol import Array, is_column_major
from multigpu.backend.select import cuda_backend, gpu_of, overwrite, to_host
from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat

ipc_readers: set[str] = set()
"""The addresses of the workers that may read this one's memory. `cluster.links` fills it."""

received: Counter[str] = Counter()
"""Bytes that this process has received from its peers, by route: "ipc", "ucx", "host" or "nccl"."""

Frames = list[Any]
Header = dict[str, Any]


class IpcError(WorkerLostError):
    """A copy by CUDA IPC has failed. The operation starts again, and goes through the host."""


class DevicePayload:
    lent = False
    """Whether its sender waits, so that the receiver may `copy_lent` its arrays when it likes."""

    def arrays(self) -> Iterable[Array]:
        raise NotImplementedError

    def is_on_gpu(self) -> bool:
        return any(gpu_of(array) is not None for array in self.arrays())


@dataclass
class Undelivered(DevicePayload):
    """Stands for a payload that could not be received.

    The task that takes it raises the error. If the transfer raised, Dask would retry it for ever.
    """

    error: Exception

    def arrays(self) -> Iterable[Array]:
        return ()


@sizeof.register(DevicePayload)
def _size(payload: DevicePayload) -> int:
    return sum(array.nbytes for array in payload.arrays())


def _compact(array: Array, xp: Any = np) -> Array:
    return xp.asarray(array, order="F" if is_column_major(array) else "C")


class _Pickler(pickle.Pickler):
    on_device: list[Array]

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, type) or gpu_of(value) is None:
            return None
        self.on_device.append(value)
        return len(self.on_device) - 1

    def reducer_override(self, value: object) -> Any:
        return _compact(value).__reduce_ex__(5) if isinstance(value, np.ndarray) else NotImplemented


class _Unpickler(pickle.Unpickler):
    on_device: list[Array]

    def persistent_load(self, index: int) -> Array:
        return self.on_device[index]


def _dumps(value: object, on_device: list[Array]) -> Frames:
    """Return a pickle and its host buffers. Device arrays are appended to `on_device` instead."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
    pickler.on_device = on_device
    pickler.dump(value)
    return [stream.getvalue(), *(buffer.raw() for buffer in buffers)]


def _loads(frames: Frames, on_device: list[Array]) -> Any:
    buffers = [bytearray(frame) if memoryview(frame).readonly else frame for frame in frames[1:]]
    unpickler = _Unpickler(io.BytesIO(frames[0]), buffers=buffers)
    unpickler.on_device = on_device
    return unpickler.load()


@dask_serialize.register(DevicePayload)
def _serialize(payload: DevicePayload, context: Header | None = None) -> tuple[Header, Frames]:
    recipient = dask_compat.recipient_of(context)
    on_device: list[Array] = []
    frames = _dumps(payload, on_device)
    ipc = cuda_backend().ipc if recipient in ipc_readers else None
    stand_ins = [(ipc and ipc.issue(array)) or to_host(array, pinned=True) for array in on_device]
    header = {"split": len(frames), "sent": bool(recipient), dask_compat.UPLOAD: not payload.lent}
    header["by_ipc"] = not all(isinstance(x, np.ndarray) for x in stand_ins)
    return header, frames + _dumps(stand_ins, [])


@dask_deserialize.register(DevicePayload)
def _deserialize(header: Header, frames: Frames) -> DevicePayload:
    ours, theirs = frames[: header["split"]], frames[header["split"] :]
    if not header[dask_compat.UPLOAD]:
        return _loads(ours, _loads(theirs, []))
    try:
        on_device = [_to_device(stand_in) for stand_in in _loads(theirs, [])]
    except Exception as error:
        if isinstance(error, MemoryError):
            return Undelivered(cuda_backend().explain(error).with_traceback(None))
        kind = IpcError if header["by_ipc"] else WorkerLostError
        return Undelivered(kind(f"data from another worker did not arrive: {error!r}"))
    if header["sent"]:
        received["host"] += sum(memoryview(frame).nbytes for frame in ours[1:] + theirs[1:])
    return _loads(ours, on_device)


def copy_lent(array: Any, *, out: Array) -> None:
    """Copy an array of a lent payload, which may have come as a ticket, straight to its place."""
    if not isinstance(array, tuple):
        overwrite(out, array)
        received["host"] += out.nbytes * isinstance(array, np.ndarray)
        return
    ipc = cuda_backend().ipc
    assert ipc, "Only a worker that has read the sender's probe is sent tickets."
    try:
        ipc.redeem(array, out)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise IpcError(f"data from another worker did not arrive: {error!r}") from None
    received["ipc"] += out.nbytes


def _to_device(stand_in: Any) -> Array:
    backend = cuda_backend()
    if isinstance(stand_in, np.ndarray):
        array = backend.asarray(stand_in)
        backend.xp.cuda.get_current_stream().synchronize()
        return array
    if backend.ipc is None:
        raise RuntimeError("this process is not one of the cluster's GPU workers")
    array = backend.ipc.redeem(stand_in)
    received["ipc"] += array.nbytes
    return array


@dask_compat.cuda_serialize.register(DevicePayload)
def _serialize_for_ucx(payload: DevicePayload) -> tuple[Header, Frames]:
    if not payload.is_on_gpu():
        raise NotImplementedError("the payload is on the host, so Dask's next serializer applies")
    on_device: list[Array] = []
    frames = _dumps(payload, on_device)
    packed = [dask_compat.cuda_dumps(_compact(array, cuda_backend().xp)) for array in on_device]
    return {"arrays": [header for header, _ in packed]}, [frame for _, (frame,) in packed] + frames


@dask_compat.cuda_deserialize.register(DevicePayload)
def _deserialize_from_ucx(header: Header, frames: Frames) -> DevicePayload:
    on_device = [
        dask_compat.cuda_loads(array, [frames[i]]) for i, array in enumerate(header["arrays"])
    ]
    received["ucx"] += sum(array.nbytes for array in on_device)
    return _loads(frames[len(on_device) :], on_device)
