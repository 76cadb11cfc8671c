"""The lock, kept by the scheduler, that lets one loop at a time run on several workers.

Two loops that each held some of the workers would wait for each other for ever.
"""

from __future__ import annotations

import asyncio
from collections import deque


class GangLock:
    def __init__(self) -> None:
        self._queue: dict[str, tuple[str, asyncio.Event]] = {}
        self._ended: deque[str] = deque(maxlen=1000)

    async def take(self, job: str, client: str) -> None:
        if job not in self._ended:  # After an interrupt, a release can overtake its request.
            self._queue[job] = client, (called := asyncio.Event())
            self._call_next()
            await called.wait()

    def end(self, job: str) -> None:
        self._ended.append(job)
        if entry := self._queue.pop(job, None):
            entry[1].set()
        self._call_next()

    def end_all_of(self, client: str) -> None:
        for job in [job for job, (owner, _) in self._queue.items() if owner == client]:
            self.end(job)

    def _call_next(self) -> None:
        if self._queue:
            next(iter(self._queue.values()))[1].set()
