"""One task's hold on a GPU. A class rather than a generator, as it precedes every launch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

import cupy

from multigpu.backend.cuda.streams import Streams

_DONE, _BUSY = 0, 600
_BROKEN = "a kernel's fault has broken this process's CUDA context; restart Python"


def is_broken() -> bool:
    """After a kernel's fault, every call in that context returns its error."""
    return cupy.cuda.runtime.streamQuery(0) not in (_DONE, _BUSY)


class Claim:
    def __init__(
        self,
        device: int,
        lock: threading.RLock,
        streams: Streams,
        explain: Callable[[MemoryError], MemoryError],
    ) -> None:
        self._device, self._lock, self._streams, self._explain = device, lock, streams, explain

    def __enter__(self) -> None:
        self._previous = cupy.cuda.runtime.getDevice()
        if self._previous != self._device:
            cupy.cuda.runtime.setDevice(self._device)
        self._lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                with suppress(cupy.cuda.runtime.CUDARuntimeError):
                    self._streams.synchronize()
                if is_broken() and _BROKEN not in getattr(error, "__notes__", ()):
                    error.add_note(_BROKEN)
                if isinstance(error, MemoryError) and (ours := self._explain(error)) is not error:
                    raise ours from None
        finally:
            self._lock.release()
            if self._previous != self._device:
                cupy.cuda.runtime.setDevice(self._previous)
