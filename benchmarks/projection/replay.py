"""The ranks' records, replayed event by event in simulated time."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.projection.links import MOST_CTAS, Links
from benchmarks.projection.meetings import Arrival, Meetings
from benchmarks.projection.sharing import URGENT, Running, share
from benchmarks.projection.times import Kernel
from benchmarks.projection.trace import Operation

_INSTANT = 1e-12


class Rank:
    """One process: its host, its streams, and what they are doing."""

    def __init__(self, number: int, operations: Sequence[Operation]) -> None:
        self.number, self.operations = number, operations
        self.next, self.host, self.charged = 0, 0.0, False
        """The host's next operation, its clock, and whether that includes the work before it."""
        self.done = bytearray(len(operations))
        self.queues = defaultdict[str, deque[tuple[int, float]]](deque)
        """Each stream's operations that have not started, and when the host queued them."""
        self.busy, self.alarms = set[str](), set[float]()
        self.running, self.collectives = list[Running](), list[Arrival]()
        self.mail = defaultdict[tuple[str, int], deque[float]](deque)
        self.updated, self.version = 0.0, 0
        self.spent, self.kernels = Counter[str](), Counter[str]()
        """The seconds in each state, and those for which each kind of kernel was running."""

    def state(self) -> str:
        if self.running:
            return "panel kernels alone" if all(x.urgent for x in self.running) else "device busy"
        if self.collectives:
            moving = any(each.moving for each in self.collectives)
            return "communication" if moving else "waiting for peers"
        return "host"

    def catch_up(self, now: float) -> None:
        if passed := now - self.updated:
            self.spent[self.state()] += passed
            for each in self.running:
                each.left -= passed * each.speed
                self.kernels[self.operations[each.position].name] += passed
            self.updated = now


class Replay:
    """Without `links` the ranks take turns on one GPU. A lone record's peers are never late.

    `collective` holds the times of a kernel like NCCL's, and `message` is the hosts' latency.
    """

    def __init__(
        self,
        records: Sequence[Sequence[Operation]],
        links: Links | None,
        collective: Kernel,
        message: float = 0,
    ) -> None:
        self.ranks = [Rank(*each) for each in enumerate(records)]
        self._links, self._message, self._meetings = links, message, Meetings()
        self._taken = min(0.5, collective.cost / collective.beside) / MOST_CTAS
        self._launching = max(0, collective.beside - collective.alone)
        self._now, self._order = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[Rank, Any], None], Rank, Any]] = []

    def run(self) -> float:
        """Return the seconds until the last rank has finished."""
        for rank in self.ranks:
            self._at(0, self._wake, rank, None)
        while self._events:
            self._now, _, action, rank, detail = heapq.heappop(self._events)
            action(rank, detail)
        if stuck := [r.number for r in self.ranks if r.busy or r.next < len(r.operations)]:
            raise RuntimeError(f"the ranks {stuck} wait for ever")
        end = max(max(rank.host, rank.updated) for rank in self.ranks)
        for rank in self.ranks:
            rank.catch_up(end)
        return end

    def _at(
        self, when: float, action: Callable[[Rank, Any], None], rank: Rank, detail: Any
    ) -> None:
        heapq.heappush(self._events, (when, next(self._order), action, rank, detail))

    def _wake(self, rank: Rank, alarm: float | None) -> None:
        """Let the host and the streams go as far as they can, and foresee the next kernel's end."""
        rank.alarms.discard(alarm)
        sharing = [rank] if self._links else self.ranks
        for each in sharing:
            each.catch_up(self._now)
        for each in [x for x in rank.running if x.left <= _INSTANT]:
            rank.running.remove(each)
            self._end(rank, each.position)
        self._run_host(rank)
        self._start_streams(rank)
        active = [each for each in sharing if each.running]
        rank.version += 1
        for each in active:
            free = 1 - self._taken * sum(x.call.ctas for x in each.collectives)
            share(each.running, free, 1 / len(active))
            each.version += 1
            soonest = max(0, min(x.left / x.speed for x in each.running))
            self._at(self._now + soonest, self._kernel_ends, each, each.version)

    def _kernel_ends(self, rank: Rank, version: int) -> None:
        if version == rank.version:
            min(rank.running, key=lambda x: x.left / x.speed).left = 0
            self._wake(rank, None)

    def _end(self, rank: Rank, position: int) -> None:
        rank.done[position] = True
        rank.busy.remove(rank.operations[position].stream)

    def _run_host(self, rank: Rank) -> None:
        while rank.next < len(rank.operations):
            kind, host, stream, after, name, peer = rank.operations[rank.next]
            if not rank.charged:
                rank.host, rank.charged = rank.host + host, True
            if kind == "wait":
                if not all(rank.done[i] for i in after):
                    return
                rank.host = max(rank.host, self._now)
            elif kind == "take":
                if not rank.mail[name, peer]:
                    return
                rank.host = max(rank.host, rank.mail[name, peer].popleft())
            elif kind == "post":
                self.ranks[peer].mail[name, rank.number].append(rank.host + self._message)
                self._at(rank.host + self._message, self._wake, self.ranks[peer], None)
            else:
                rank.queues[stream].append((rank.next, rank.host))
            rank.next, rank.charged = rank.next + 1, False

    def _start_streams(self, rank: Rank) -> None:
        for stream, queue in rank.queues.items():
            if not queue or stream in rank.busy:
                continue
            position, queued = queue[0]
            kind, _, _, after, _, detail = rank.operations[position]
            if not all(rank.done[i] for i in after):
                continue
            if queued > self._now:
                if queued not in rank.alarms:
                    rank.alarms.add(queued)
                    self._at(queued, self._wake, rank, queued)
                continue
            queue.popleft()
            rank.busy.add(stream)
            if kind == "kernel":
                rank.running.append(Running(position, detail, stream in URGENT, detail.alone))
                continue
            # A collective must first get its multiprocessors, and holds them while it waits.
            delay = self._launching * any(not each.urgent for each in rank.running)
            rank.collectives.append(Arrival(detail, position, self._links.seconds(detail)))
            self._at(self._now + delay, self._arrive, rank, rank.collectives[-1])

    def _arrive(self, rank: Rank, arrival: Arrival) -> None:
        lone = len(self.ranks) == 1
        for each in [arrival] if lone else self._meetings.arrive(arrival):
            member = rank if lone else self.ranks[each.call.rank]
            member.catch_up(self._now)
            each.moving = True
            self._at(self._now + each.seconds, self._collective_ends, member, each)

    def _collective_ends(self, rank: Rank, arrival: Arrival) -> None:
        rank.catch_up(self._now)
        rank.collectives.remove(arrival)
        self._end(rank, arrival.position)
        self._wake(rank, None)
