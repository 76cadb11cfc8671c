"""How the kernels that one process has running slow each other down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.projection.times import Kernel

URGENT = "panel", "communication"
_LEAST_SHARE = 0.02


@dataclass(slots=True, eq=False)
class Running:
    """`left` is in the seconds that the kernel would take alone, and `speed` is 1 when it is."""

    position: int
    kernel: Kernel
    urgent: bool
    left: float
    speed: float = 1

    @property
    def load(self) -> float:
        """The share of the device that the kernel can use."""
        return min(1, max(_LEAST_SHARE, self.kernel.paired / self.kernel.alone))


def share(running: Sequence[Running], free: float, turn: float) -> None:
    """Set the speeds, given the share of the device that collectives leave `free`.

    An urgent kernel beside others runs as it did beside large products, and takes from them what
    it took from those. The others divide the rest. The process has the GPU for `turn` of the time.
    """
    demand, rest = sum(each.load for each in running if not each.urgent), free
    for each in running:
        if each.urgent:
            each.speed = turn * min(1, free / each.load)
            if demand:
                beside = max(each.kernel.beside, each.kernel.alone)
                each.speed *= each.kernel.alone / beside
                rest *= max(_LEAST_SHARE, 1 - each.kernel.cost / beside)
    for each in running:
        if not each.urgent:
            each.speed = turn * min(1, rest / demand)
