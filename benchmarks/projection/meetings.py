"""Matching the ranks' collectives, each of which starts once its members have reached it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from benchmarks.projection.links import Collective


@dataclass(slots=True, eq=False)
class Arrival:
    call: Collective
    position: int
    own_seconds: float
    seconds: float = field(init=False)
    """The time of the busiest among this rank and its peers."""
    missing: int = 0
    moving: bool = False

    def __post_init__(self) -> None:
        self.seconds = self.own_seconds


class Meetings:
    """As in NCCL, the calls within a group, or from one rank to another, match in their order."""

    def __init__(self) -> None:
        self._waiting = defaultdict[Any, list[Arrival]](list)

    def arrive(self, arrival: Arrival) -> list[Arrival]:
        """Return the calls that can start now."""
        call = arrival.call
        if call.kind == "exchange":
            return self._pair(arrival)
        present = self._waiting[call.members]
        if present and (present[0].call.kind, present[0].call.nbytes) != (call.kind, call.nbytes):
            raise RuntimeError(f"the ranks disagree: {present[0].call} meets {call}")
        present.append(arrival)
        return self._waiting.pop(call.members) if len(present) == len(call.members) else []

    def _pair(self, arrival: Arrival) -> list[Arrival]:
        call, ready = arrival.call, []
        messages = [(call.rank, peer, size) for peer, size in call.sends.items()]
        messages += [(peer, call.rank, size) for peer, size in call.receives.items()]
        for message in messages:
            waiting = self._waiting[call.members, message]
            if not waiting or waiting[0].call.rank == call.rank:
                waiting.append(arrival)
                arrival.missing += 1
                continue
            other = waiting.pop(0)
            if not waiting:
                del self._waiting[call.members, message]
            arrival.seconds = max(arrival.seconds, other.own_seconds)
            other.seconds = max(other.seconds, arrival.own_seconds)
            other.missing -= 1
            if not other.missing:
                ready.append(other)
        return ready if arrival.missing else [*ready, arrival]
