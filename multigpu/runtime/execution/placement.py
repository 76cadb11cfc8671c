"""Choosing the workers, the process grid and the block size for a dense operation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from multigpu.backend.protocol import BackendName
from multigpu.runtime.comm.communicator import GridShape

LOPSIDED = 8
"""From this ratio of its sides, a matrix is cut along the longer one alone."""
WORTH_SPREADING = 2**22
"""A lopsided matrix of fewer bytes stays in one piece."""

_CHUNK_BYTES = {"cpu": 2**26, "cuda": 2**30}
_COLUMNS_PER_CPU = 512
_GPU_FLOPS, _NVLINK_RATE, _NETWORK_RATE = 45e12, 300e9, 12e9
_SECONDS_PER_RUN, _SECONDS_PER_COLUMN = 0.02, 2e-6
"""What several GPUs pay to start together, and to wait for each other's panels."""
_BLOCKS_PER_RANK = 16
"""With fewer block columns each, the ranks of a row have unequal work."""


class Device(NamedTuple):
    """Workers with equal devices share one."""

    host: str = ""
    name: str = ""
    fast_links: bool = False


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
    style: Literal["cubic", "everywhere", "tall", "in place"] = "cubic"
    """Cubic work gets as many workers as pay. Tall and in-place work runs where its data is."""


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

    def column_owner(self, j: int) -> int:
        """The rank that holds block column j whole. It is in the grid column that factors it."""
        p, q = self.grid
        return j % q * p + j // q % p


def chunk_count(nbytes: int, backend: BackendName, workers: int) -> int:
    """Return a multiple of `workers` that gives chunks of a size the backend works well on."""
    return workers * -(-nbytes // (_CHUNK_BYTES[backend] * workers))


def place(
    resources: Resources, demand: Demand, block: int | None, holders: Sequence[str] = ()
) -> Placement:
    """`holders` says where each chunk of the largest operand lies."""
    hosts = [device.host for device in resources.devices.values()]
    workers = sorted(resources.devices, key=lambda w: hosts.index(resources.devices[w].host))
    everywhere = bool(resources.grid) or demand.style == "everywhere"
    if not everywhere:
        workers = _workers(resources, demand, block, workers, holders)
    devices = [resources.devices[worker] for worker in workers]
    if demand.style in ("tall", "in place"):
        grid = (len(workers), 1) if demand.style == "tall" else (1, len(workers))
    else:
        grid = _grid(devices)
    grid, size = resources.grid or grid, max(demand.shape)
    width = _block(resources.backend, demand.shape[1], grid, len(set(devices)))
    if everywhere:
        width = min(width, max(1, -(-size // (2 * max(grid)))))
    asked = bool(block or resources.grid)
    return Placement(
        tuple(workers), grid, block or width, resources.backend, resources.capacity, asked
    )


def _workers(
    resources: Resources,
    demand: Demand,
    block: int | None,
    workers: list[str],
    holders: Sequence[str],
) -> list[str]:
    lying = [worker for worker in workers if worker in set(holders)]
    least = min(len(workers), max(1, math.ceil(demand.nbytes / resources.capacity)))
    if demand.style != "cubic":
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
        devices = [resources.devices[worker] for worker in workers]
        counts = range(least, len(workers) + 1) if least <= len(apart) else [len(workers)]
        count = min(counts, key=lambda count: _seconds(demand.shape, devices[:count]))
    return lying[:1] if count == 1 and lying else workers[:count]


def _is_one_fast_host(devices: Sequence[Device]) -> bool:
    one_host = len({device.host for device in devices}) == 1
    return one_host and (len(set(devices)) == 1 or all(device.fast_links for device in devices))


def _grid(devices: Sequence[Device]) -> GridShape:
    """One row needs the fewest messages, and a square the fewest bytes."""
    count = len(devices)
    if _is_one_fast_host(devices):
        return 1, count
    rows = max(p for p in range(1, math.isqrt(count) + 1) if count % p == 0)
    return rows, count // rows


def _seconds(shape: tuple[int, int], devices: Sequence[Device]) -> float:
    """Estimate a factorization's time roughly, to compare numbers of GPUs."""
    (p, q), entries = _grid(devices), math.prod(shape)
    computing = entries * min(shape) / 2 / (p * q * _GPU_FLOPS)
    if len(devices) == 1:
        return computing
    rate = _NVLINK_RATE if _is_one_fast_host(devices) else _NETWORK_RATE
    moving = 4 * entries * (p + q - 2) / (p * q) / rate
    waiting = _SECONDS_PER_RUN + min(shape) * _SECONDS_PER_COLUMN
    return max(computing, moving) + min(computing, moving) / 4 + waiting


def _block(backend: BackendName, n: int, grid: GridShape, devices: int) -> int:
    if backend == "cpu":
        return 256 if n < 4096 else 512
    if devices == 1:
        return 4096 if grid == (1, 1) and n >= 40960 else 2048
    return 2048 if n >= 2048 * _BLOCKS_PER_RANK * max(grid) else 1024
