"""A rough estimate of a dense call's time, by which grids and numbers of GPUs are compared.

Its constants are an H100's, and were chosen so that it ranks grids as the projection in
`benchmarks/` does. The arithmetic overlaps a chain in which each panel waits for the one before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from multigpu.runtime.comm.communicator import GridShape

_GPU_FLOPS, _NVLINK_RATE, _NETWORK_RATE = 50e12, 300e9, 20e9
_SECONDS_PER_RUN = 0.02
"""What several GPUs pay to start together."""
_SECONDS_PER_COLUMN, _SECONDS_PER_PIVOT, _SECONDS_PER_PIVOT_ROW = 1.5e-6, 3.5e-6, 3.5e-11
_SECONDS_PER_PANEL_ENTRY = 1e-11
"""Without pivoting, the rows of ranks share the solve under the diagonal block."""
_UNEVEN_COLUMNS = 3072
"""The busiest rank has about so many columns' more work for each further row or column of ranks."""
_SEVERAL_ROWS = 0.03
"""Several rows of ranks take so much longer, for their further messages and copies."""


class Device(NamedTuple):
    """Workers with equal devices share one."""

    host: str = ""
    name: str = ""
    domain: str = ""
    """GPUs that NVLink joins have the same one, within a host or across a rack."""

    @property
    def island(self) -> str:
        """The name that a device shares with its nearest neighbours."""
        return self.domain or self.host


def is_one_domain(devices: Sequence[Device]) -> bool:
    return all(device.domain and device.domain == devices[0].domain for device in devices)


def fastest_grids(
    shape: tuple[int, int], flops: float, pivoted: bool, devices: Sequence[Device]
) -> list[tuple[float, GridShape]]:
    """Return the least seconds, and their grid, for the first device, the first two, and so on.

    The devices of an island must be neighbours, as the ranks of a grid column are.
    """
    found, fast, per_island = [], True, 0
    for count, device in enumerate(devices, 1):
        fast &= bool(device.domain)
        if device.island != devices[max(count - 2, 0)].island:
            per_island = math.gcd(per_island, count - 1)
        options = []
        for p, q in ((p, count // p) for p in range(1, count + 1) if count % p == 0):
            within = not per_island, per_island % p == 0  # It is 0 while there is one island.
            rates = (_NVLINK_RATE if fast and near else _NETWORK_RATE for near in within)
            options.append((_seconds(shape, flops, pivoted, p, q, *rates), (p, q)))
        found.append(min(options))
    return found


def _seconds(
    shape: tuple[int, int],
    flops: float,
    pivoted: bool,
    p: int,
    q: int,
    along_rows: float,
    along_columns: float,
) -> float:
    steps, entries, count = max(1, min(shape)), math.prod(shape), p * q
    uneven = _UNEVEN_COLUMNS * (p + q - 2) / steps + _SEVERAL_ROWS * (p > 1)
    computing = max(flops, entries * steps / 3) * (1 + uneven) / (count * _GPU_FLOPS)
    # A factorization's panels make up half the matrix, and a product's all of it.
    nbytes = entries * (8 if flops > entries * steps and not pivoted else 4)
    chain, down = steps * _SECONDS_PER_COLUMN + entries * _SECONDS_PER_PANEL_ENTRY / p, 1 / q
    if pivoted:  # A grid column also swaps rows, and sends each panel to one rank and back.
        chain = steps * (_SECONDS_PER_PIVOT * (1 + (p > 1)) + _SECONDS_PER_PIVOT_ROW * shape[0])
        down = 3 / q + 2
    chain += nbytes * ((q > 1) / p / along_rows + (p > 1) * down / along_columns)
    if pivoted and p > 1:  # The panel's grid column waits for the one rank that factors it.
        computing += chain / q
    # An operand lies in whole columns, so it must first move if there are several rows of ranks.
    starting = _SECONDS_PER_RUN * (count > 1) + nbytes / count / along_rows * (p > 1)
    return starting + max(computing, chain) + min(computing, chain) / 4
