"""The projection of one case: its recording, its replay, and Dask's fixed cost."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.projection.cases import Case
from benchmarks.projection.recording import record
from benchmarks.projection.replay import Replay
from benchmarks.projection.times import Times
from multigpu.runtime.execution.placement import Placement


class Projection(NamedTuple):
    seconds: float
    placement: Placement
    critical: int
    """The rank whose device is busy for longest. All the ranks end together."""
    spent: dict[str, float]
    """Where that rank's time goes. The parts add up to `seconds`."""
    kernels: dict[str, float]
    """For how long each kind of kernel runs there. These overlap."""
    received: int
    """The bytes that the busiest rank receives."""

    @property
    def layout(self) -> str:
        return "{}×{}, block {}".format(*self.placement.grid, self.placement.block)


def project(case: Case, times: Times, only: int | None = None) -> Projection:
    """With `only`, that rank runs alone and without Dask, and its peers are never late."""
    placement, recordings = case.placement(), record(case, times, only)
    collective = times.kernel("collective", placement.block, placement.block)
    records = [each.operations for each in recordings]
    replay = Replay(records, case.links, collective, times.calls["message"])
    seconds, dask = replay.run(), times.dask(len(records)) if only is None else 0
    rank = max(replay.ranks, key=lambda r: r.spent["device busy"] + r.spent["panel kernels alone"])
    spent, kernels = dict(rank.spent.most_common(), Dask=dask), dict(rank.kernels.most_common())
    received = max(each.received for each in recordings)
    return Projection(seconds + dask, placement, only or rank.number, spent, kernels, received)
