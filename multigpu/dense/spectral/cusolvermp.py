"""The whole eigendecomposition by cuSOLVERMp, on the run's own grid of GPUs."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import LOWER, Array
from multigpu.backend.select import to_host
from multigpu.dense.blas.contiguous import Corner, contiguous, contiguous_copy
from multigpu.dense.blas.measures import diagonal_of
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled

_BLOCK, _PROBES = 512, 4
_LEAST_BLOCK = 8
"""Version 0.8 can crash on the tiniest blocks."""
_LEAST_SECONDS, _SECONDS_PER_COLUMN, _LEAST_RATE = 120, 0.2, 2e10
"""The library shows no progress, so it counts as stalled only once it is slower than all this."""


def _block(grid: Grid, n: int) -> int:
    """Every rank must own some of the matrix."""
    return min(_BLOCK, grid.placement.block, n // max(grid.placement.grid))


def serves(grid: Grid, n: int) -> bool:
    """Whether all ranks have the library, and are connected by NCCL."""
    allowed = grid.placement.cusolvermp and not grid.paged and _block(grid, n) >= _LEAST_BLOCK
    if not (allowed and grid.world.lending()):
        return False
    return all(grid.world.allgather_objects(bool(grid.backend.cusolvermp())))


def diagonalize(grid: Grid, given: Tiled) -> tuple[Array, DistributedMatrix, float] | None:
    """Return the eigenvalues on the host, their vectors, and the scale of the values.

    Returns None if the answer is wrong, as releases before 0.9.1 can make it without a word.
    """
    n, backend = given.shape[0], grid.backend
    a, scale = contiguous_copy(grid, given, block := _block(grid, n), LOWER)
    # The library overwrites the matrix, so the products that will check it come first.
    probes = np.random.default_rng(0).standard_normal((_PROBES, n)).T.astype(grid.dtype)
    z, lower = backend.asarray(probes), Corner(a)
    expected = to_host(lower.times(z) + lower.times(z, adjoint=True))
    expected -= diagonal_of(a)[:, None] * probes

    v, library, lend = contiguous(grid, a.shape, block), backend.cusolvermp(), grid.world.lending()
    assert library and lend
    flops = 14 / 3 * n**3 / grid.size
    seconds = _LEAST_SECONDS + n * _SECONDS_PER_COLUMN + flops / _LEAST_RATE
    with lend(_LEAST_SECONDS) as connection:
        devices = library.grid_for(connection, grid.placement.grid)
    # A rank that runs out of memory must do so before its peers have entered the library.
    with (
        library.eigh(devices, n, block, lower.array, Corner(v).array) as solve,
        grid.task("eigh", "cusolvermp"),
        lend(seconds),
    ):
        values, info = solve()
        grid.counter.add_flops(v, flops)
    grid.world.broadcast(values, 0)
    if any(grid.world.allgather_objects(not _is_right(v, values, probes, expected) or info)):
        return None
    return values, v, scale


def _is_right(v: DistributedMatrix, values: Array, probes: Array, expected: Array) -> bool:
    """Whether V V^H z = z and V diag(values) V^H z = A z, to rounding error."""
    backend, vectors = v.backend, Corner(v)
    rotated = to_host(vectors.times(backend.asarray(probes), adjoint=True))
    both = np.asfortranarray(np.hstack([rotated, values[:, None] * rotated]))
    back, image = np.hsplit(to_host(vectors.times(backend.asarray(both))), 2)
    limit = 8 * max(len(v), 8) * np.finfo(v.dtype).eps * np.linalg.norm(probes)
    errors = np.linalg.norm(back - probes), np.linalg.norm(image - expected)
    ascends = bool((np.diff(values) >= 0).all())
    return ascends and errors[0] <= limit and errors[1] <= limit * abs(values).max()
