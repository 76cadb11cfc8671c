"""The caller's operations on a cluster: what each has to do, how it ended, and cancelling it."""

from __future__ import annotations

import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from multigpu.errors import CancelledError

_REMEMBERED = 50


@dataclass(eq=False)
class Operation:
    name: str
    expected: float = 0
    """An estimate of the flops, for an operation that plans its steps as it goes."""
    planned: float = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    error: str = ""
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def flops(self) -> float:
        return self.planned if self.state == "done" else max(self.planned, self.expected)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    def start_again(self) -> None:
        self.id, self.planned = uuid.uuid4().hex, 0


current: ContextVar[Operation | None] = ContextVar("operation", default=None)
latest: ContextVar[Operation | None] = ContextVar("latest operation", default=None)


def check_cancelled() -> None:
    if (operation := current.get()) and operation.stop.is_set():
        raise CancelledError(f"{operation.name} was cancelled; run the cell again to restart it")


class Activity:
    """One cluster's operations. Any thread may read or cancel them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Operation] = []
        self._ended: deque[Operation] = deque(maxlen=_REMEMBERED)

    def operations(self) -> list[Operation]:
        """Return the operations that ended recently and then the running ones, oldest first."""
        with self._lock:
            return [*self._ended, *self._running]

    def cancel(self) -> int:
        """Ask every running operation to stop, and return how many there were."""
        with self._lock:
            for operation in self._running:
                operation.stop.set()
            return len(self._running)

    @contextmanager
    def begin(self, name: str, expected: float) -> Iterator[Operation]:
        operation = Operation(name, expected)
        with self._lock:
            self._running.append(operation)
        token = current.set(operation)
        latest.set(operation)
        try:
            yield operation
            operation.state = "done"
        except (KeyboardInterrupt, CancelledError):
            operation.state = "cancelled"
            raise
        except BaseException as error:
            # Only the text is kept, since the error would keep the arrays in its frames alive.
            operation.state, operation.error = "failed", f"{type(error).__name__}: {error}"
            raise
        finally:
            current.reset(token)
            operation.ended = time.monotonic()
            with self._lock:
                self._running.remove(operation)
                self._ended.append(operation)
