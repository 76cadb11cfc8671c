"""How long a collective takes once its members have reached it. One GPU cannot measure this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from multigpu.runtime.comm.communicator import Members

GPUS_PER_HOST = 8
MOST_CTAS = 16
"""This is the limit that the library gives NCCL."""
_BYTES_PER_CTA = 2**15
"""NCCL is assumed to give a short message fewer CTAs."""


class Collective(NamedTuple):
    """One rank's call. All ranks are given by their numbers in the whole run."""

    kind: Literal["broadcast", "allreduce", "allgather", "exchange"]
    rank: int
    members: Members
    nbytes: int
    """The length of the whole array, or of all that an exchange sends and receives."""
    sends: Mapping[int, int] = {}
    receives: Mapping[int, int] = {}

    @property
    def ctas(self) -> int:
        return min(MOST_CTAS, -(-self.nbytes // _BYTES_PER_CTA))


class Link(NamedTuple):
    rate: float
    """The bytes per second that each GPU can send, and receive as well."""
    latency: float
    """The seconds that NCCL is assumed to take for an empty collective."""


class Links(NamedTuple):
    """The links within a host and between hosts. If they are equal, they are one fabric."""

    name: str
    inside: Link
    between: Link

    def seconds(self, call: Collective) -> float:
        """An exchange's time is that of this rank's own share, which a busier peer prolongs."""
        if call.kind == "exchange":
            return max(self._one_way(call.rank, each) for each in (call.sends, call.receives))
        link, count = self._link(call.members[0], call.members[-1]), len(call.members)
        passes = {"broadcast": 1, "allgather": 1 - 1 / count, "allreduce": 2 - 2 / count}
        return link.latency + passes[call.kind] * call.nbytes / link.rate

    def _link(self, one: int, other: int) -> Link:
        return self.inside if one // GPUS_PER_HOST == other // GPUS_PER_HOST else self.between

    def _one_way(self, rank: int, sizes: Mapping[int, int]) -> float:
        totals: dict[Link, int] = {}
        for peer, nbytes in sizes.items():
            link = self._link(rank, peer)
            totals[link] = totals.get(link, 0) + nbytes
        return max((link.latency + size / link.rate for link, size in totals.items()), default=0)


NVLINK, NETWORK = Link(300e9, 20e-6), Link(25e9, 50e-6)
FAST = Links("300 GB/s", NVLINK, NVLINK)
SLOW = Links("25 GB/s", NETWORK, NETWORK)
HOSTS = Links(f"hosts of {GPUS_PER_HOST}", NVLINK, NETWORK)
