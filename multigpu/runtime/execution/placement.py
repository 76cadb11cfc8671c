"""Choosing the workers, the process grid and the block size for a dense operation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import dask

from multigpu.backend.protocol import BackendName
from multigpu.runtime.comm.communicator import GridShape
from multigpu.runtime.execution.cost_model import Device, fastest_grids, is_one_domain

LOPSIDED = 8
"""From this ratio of its sides, a matrix is cut along the longer one alone."""
WORTH_SPREADING = 2**22
"""A lopsided matrix of fewer bytes stays in one piece."""

_CHUNK_BYTES = {"cpu": 2**26, "cuda": 2**30}
_COLUMNS_PER_CPU = 512
_LONG_ROW = 8
_NARROWEST, _BLOCKS_PER_DEVICE = 256, 12
_BLOCKS_PER_RANK = 16
"""With fewer block columns each, the ranks of a row have unequal work."""

Style = Literal["cubic", "pivoted", "everywhere", "tall", "in place"]
"""Cubic work gets as many workers as pay, and so does pivoted work, whose panels are each factored
on one rank. Tall and in-place work runs where its data is."""
Int8Setting = bool | Literal["always"]
"""Whether updates in double precision may be done in integers, and even if that is slower."""


class Resources(NamedTuple):
    """What an executor offers. `grid` is the one that the caller has asked for, if any."""

    backend: BackendName
    devices: Mapping[str, Device]
    capacity: int
    grid: GridShape | None = None


class Demand(NamedTuple):
    """What an operation needs: the shape of its main matrix, and all its bytes at their peak."""

    shape: tuple[int, int]
    nbytes: float = 0
    style: Style = "cubic"
    flops: float = 0
    scratch: int = 0
    """The block columns that its steps hold beyond the usual ones."""


class Placement(NamedTuple):
    """The ranks of a run, in order, and how matrices are cut over them."""

    workers: tuple[str, ...]
    grid: GridShape
    block: int
    backend: BackendName
    capacity: int
    asked: bool = False
    """Whether the caller chose the block or the grid, so that even small matrices are spread."""
    whole: bool = False
    """Whether results are plain arrays, each in one piece."""
    cusolvermp: bool = False
    """Whether the caller allows cuSOLVERMp, where it is installed."""
    int8: Int8Setting = False

    def column_owner(self, j: int) -> int:
        """The rank that holds block column j whole. It is in the grid column that factors it."""
        p, q = self.grid
        return j % q * p + j // q % p


def int8_setting() -> Int8Setting:
    if (setting := dask.config.get("multigpu.int8", True)) not in (True, False, "always"):
        raise ValueError(f'multigpu.int8 must be True, False or "always", not {setting!r}')
    return setting


def chunk_count(nbytes: int, backend: BackendName, workers: int) -> int:
    """Return a multiple of `workers` that gives chunks of a size the backend works well on."""
    return workers * -(-nbytes // (_CHUNK_BYTES[backend] * workers))


def place(
    resources: Resources, demand: Demand, block: int | None, holders: Sequence[str] = ()
) -> Placement:
    """`holders` says where each chunk of the largest operand lies."""
    islands = [device.island for device in resources.devices.values()]
    workers = sorted(resources.devices, key=lambda w: islands.index(resources.devices[w].island))
    everywhere = bool(resources.grid) or demand.style == "everywhere"
    if not everywhere:
        workers = _workers(resources, demand, block, workers, holders)
    devices = [resources.devices[worker] for worker in workers]
    if demand.style in ("tall", "in place"):
        grid = (len(workers), 1) if demand.style == "tall" else (1, len(workers))
    else:
        grid = _estimates(demand, devices)[-1][1]
    grid = resources.grid or grid
    width = _block(resources, demand, grid, devices)
    if demand.nbytes > len(workers) * resources.capacity and demand.style != "tall":
        # Beyond the devices' memory, a round must be many block columns of double precision wide.
        column = 8 * demand.shape[0] / grid[0]
        while width > _NARROWEST and _BLOCKS_PER_DEVICE * column * width > resources.capacity:
            width //= 2
    if everywhere:  # Blocks that are cut to a short side would be countless along a long one.
        size = demand.shape[1] if grid[0] == 1 < grid[1] else max(demand.shape)
        width = min(width, max(1, -(-size // (2 * max(grid)))))
    return Placement(
        tuple(workers), grid, block or width, resources.backend, resources.capacity,
        asked=bool(block or resources.grid), int8=int8_setting(),
        cusolvermp=len(workers) > 1 and bool(dask.config.get("multigpu.cusolvermp", True)),
    )  # fmt: skip


def place_matrix(resources: Resources, shape: tuple[int, int], nbytes: int) -> Placement:
    """Place a matrix whose use is not known yet as LU would, with room for its factor."""
    flops = 2 / 3 * math.prod(shape) * min(shape)
    return place(resources, Demand(shape, 2 * nbytes, "pivoted", flops), None)


def _workers(
    resources: Resources,
    demand: Demand,
    block: int | None,
    workers: list[str],
    holders: Sequence[str],
) -> list[str]:
    lying = [worker for worker in workers if worker in set(holders)]
    least = min(len(workers), max(1, math.ceil(demand.nbytes / resources.capacity)))
    if demand.style in ("tall", "in place"):
        large = demand.nbytes > WORTH_SPREADING
        if block or (large and len(lying) < least):
            return workers
        return lying or workers[:1]
    if block:
        count = max(1, -(-demand.shape[1] // block))
    elif resources.backend == "cpu":
        count = max(least, demand.shape[1] // _COLUMNS_PER_CPU)
    else:
        # A second worker on a GPU adds no speed, so it takes part only for its memory.
        apart = list({resources.devices[w]: w for w in reversed(workers)}.values())
        workers = [w for w in workers if w in apart] if least <= len(apart) else workers
        estimates = _estimates(demand, [resources.devices[worker] for worker in workers])
        count = math.prod(min(estimates[least - 1 if least <= len(apart) else -1 :])[1])
    return lying[:1] if count == 1 and lying else workers[:count]


def _estimates(demand: Demand, devices: Sequence[Device]) -> list[tuple[float, GridShape]]:
    if len(set(devices)) == 1:  # No link is between them, and one row needs the fewest messages.
        return [(0, (1, count + 1)) for count in range(len(devices))]
    return fastest_grids(demand.shape, demand.flops, demand.style == "pivoted", devices)


def _block(resources: Resources, demand: Demand, grid: GridShape, devices: Sequence[Device]) -> int:
    n = demand.shape[1]
    if resources.backend == "cpu":
        return 256 if n < 4096 else 512
    if len(set(devices)) == 1:
        # Workers that share a GPU wait for each message, so they gain sooner from fewer steps.
        large = n >= (65536 if len(devices) == 1 else 16384)
        # The steps' block columns, in double precision, may fill half of what a worker stores.
        buffers = (4 + demand.scratch) * 4096 * n * 8
        return 4096 if large and buffers <= resources.capacity / 2 else 2048
    # On a slow link, a narrower panel also leaves less of its broadcast uncovered.
    blocks = _BLOCKS_PER_RANK * max(grid) * (1 if is_one_domain(devices) else 1.5)
    if demand.style == "pivoted" and grid[0] == 1 and grid[1] >= _LONG_ROW and n < 512 * blocks:
        return 512  # The chain of panels takes the time, and narrow ones have less arithmetic.
    return 2048 if n >= 2048 * blocks else 1024
