"""One rank's messages during one run, whatever carries them."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Literal

POLL_SECONDS = 0.05

Topic = Literal["data", "receipt", "error"]
"""Messages from one sender arrive in order within each topic."""
Post = Callable[[int, Topic, Any], None]
"""Sends a message to a rank, without waiting for it to arrive."""


class Mailbox:
    """Messages may arrive before the rank's task has started."""

    def __init__(self) -> None:
        self.opened = self.closed = False
        self.error: BaseException | None = None
        """Why the run must stop: a peer's own error, or its loss."""
        self._queues: dict[tuple[int, Topic], deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()

    def deliver(self, sender: int, topic: Topic, message: Any) -> None:
        if topic == "error":
            self.fail(message)
            return
        with self._changed:
            if not (self.closed or self.error):
                self._queues[sender, topic].append(message)
                self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Messages are dropped, since a rank that never starts would keep their arrays."""
        with self._changed:
            if not (self.closed or self.error):
                self.error = error
                self._queues.clear()
                self._changed.notify_all()

    def take(self, sender: int, topic: Topic, check: Callable[[], None]) -> Any:
        """Wait for the next message. `check` raises if the run must stop instead."""
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._queues[sender, topic] or self.error, POLL_SECONDS
                )
                if queue := self._queues[sender, topic]:
                    return queue.popleft()
            check()

    def close(self) -> None:
        with self._changed:
            self.closed, self.error = True, None
            self._queues.clear()
