"""The eigendecomposition of a Hermitian matrix that no one device takes. Without cuSOLVERMp it is
bisected until the parts are diagonal or fit a device, and those are then solved side by side."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.batched import stacks
from multigpu.batched.chunk import Chunk
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import (
    diagonal_of,
    in_range,
    measure,
    read,
)
from multigpu.dense.blas.permutation import permute_rows
from multigpu.dense.blas.product import product
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.spectral import cusolvermp
from multigpu.dense.spectral.bisection import bisect
from multigpu.dense.spectral.polar import rounding_error
from multigpu.runtime.execution.placement import Placement, Resources

WORKSPACE = 6
"""One device needs so many matrices: the one gathered, its copy, and cuSOLVER's four."""
_LARGEST_ON_A_GPU = 32768
_LARGEST_SHARE = 0.7
"""A part's order is at most this share of the whole, so no device gets over half the entries."""


class Spectrum(NamedTuple):
    """Ascending eigenvalues on the host, their vectors if asked for, and how they were found."""

    values: Array
    vectors: Tiled | None
    method: str


def largest_on_one_device(devices: Resources | Placement, dtype: DType, matrices: int) -> int:
    """Return the largest order of a problem that needs room for so many matrices."""
    order = math.isqrt(devices.capacity // (matrices * dtype.itemsize))
    return min(order, _LARGEST_ON_A_GPU) if devices.backend == "cuda" else order


def _largest_leaf(grid: Grid) -> int:
    """Return the largest order that every rank can both store and solve."""
    stored = largest_on_one_device(grid.placement, grid.dtype, WORKSPACE + 1)
    return min(stored, *grid.world.allgather_objects(grid.backend.largest_eigh()))


def flops(n: int, vectors: bool) -> float:
    return n**3 * (14 / 3 if vectors else 4 / 3)


def gathered_on(grid: Grid, a: Tiled, rank: int) -> Array:
    """Return a copy of the whole matrix on one rank, and None on the others."""
    whole = combine(grid, Distribution.on_rank(a.shape, rank, grid.size), Term(a))
    return whole.array(whole.slabs[0]) if rank == grid.rank else None


def held_by(grid: Grid, rank: int, x: Array, shape: tuple[int, int]) -> Tiled:
    """Wrap a matrix that one rank has."""
    tiling = Distribution.on_rank(shape, rank, grid.size).tiling()
    return Chunked(tiling, grid.dtype, lambda rows, columns: x[rows, columns])


def diagonalize(grid: Grid, a: Tiled, *, vectors: bool) -> Spectrum:
    n, fitting = a.shape[0], _largest_leaf(grid)
    if n <= 1 or (n <= fitting and not grid.placement.asked):
        return Spectrum(*_conquer(grid, [a], vectors)[0], "one device")
    v: DistributedMatrix | None
    if (tried := cusolvermp.serves(grid, n)) and (found := cusolvermp.diagonalize(grid, a)):
        (values, v, scale), method = found, "cuSOLVERMp"
    else:
        method = "bisection" + ", since cuSOLVERMp's answer failed its check" * tried
        copy, scale, sizes = in_range(read(grid, a, "C"))
        values, v = _divide_and_conquer(copy, sizes.frobenius, vectors, fitting)
    with np.errstate(over="ignore"):
        values = (values / scale).astype(np.finfo(grid.dtype).dtype)
    return Spectrum(values, v if vectors else None, method)


class _Part(NamedTuple):
    """`matrix` is basis^H (A - shift) basis. If that is diagonal, only its `diagonal` is kept."""

    matrix: Any
    shift: float
    basis: DistributedMatrix | None = None
    diagonal: Array = None


def _divide_and_conquer(
    a: DistributedMatrix, norm: float, vectors: bool, fitting: int
) -> tuple[Array, DistributedMatrix | None]:
    """`norm` is Frobenius's, and `fitting` the largest order that one device takes."""
    grid, n, eps = a.grid, len(a), float(np.finfo(a.dtype).eps)
    largest = max(1, min(fitting, int(_LARGEST_SHARE * n)))
    pending, parts, tolerance = [_Part(a, 0)], [], rounding_error(a, norm)
    del a
    while pending:
        part = pending.pop()
        if len(part.matrix) <= largest:
            parts.append(part)
            continue
        diagonal = diagonal_of(part.matrix).real.astype(np.float64)
        rest = measure(combine(grid, part.matrix.shape, Term(part.matrix), diagonal=-diagonal))
        if rest.frobenius <= 2 * eps * norm:
            parts.append(part._replace(matrix=None, diagonal=diagonal))
            continue
        for half in reversed(bisect(part.matrix, diagonal, rest, tolerance)):
            basis = half.basis if part.basis is None else product(grid, part.basis, half.basis)
            pending.append(_Part(half.matrix, part.shift + half.shift, basis if vectors else None))

    solved = _conquer(grid, [part.matrix for part in parts if part.diagonal is None], vectors)
    values, terms, start = [], [], 0
    for part in parts:
        own, rotation = solved.pop(0) if part.diagonal is None else _sorted(grid, part, vectors)
        if rotation is not None:
            columns = rotation if part.basis is None else product(grid, part.basis, rotation)
            terms.append(Term(columns, at=(0, start)))
        values.append(own.astype(np.float64) + part.shift)
        start += len(own)
    # Neighbouring parts may overlap by a rounding error.
    return np.sort(np.concatenate(values)), combine(grid, (n, n), *terms) if vectors else None


def _sorted(grid: Grid, part: _Part, vectors: bool) -> tuple[Array, Tiled | None]:
    order, permutation = np.argsort(part.diagonal, kind="stable"), None
    if vectors:
        permutation = combine(grid, (len(order), len(order)), diagonal=1)
        permute_rows(permutation, np.argsort(order))
    return part.diagonal[order], permutation


def _conquer(grid: Grid, matrices: list[Tiled], vectors: bool) -> list[tuple[Array, Tiled | None]]:
    """Solve each matrix on one rank, as many at a time as there are ranks."""
    solved: list[tuple[Array, Tiled | None]] = []
    for first in range(0, len(matrices), grid.size):
        these, values, v = matrices[first : first + grid.size], None, [None]
        own = [gathered_on(grid, a, rank) for rank, a in enumerate(these)][grid.rank :]
        if own:
            with grid.task("eigh", "leaf"):
                (w, *v), _ = stacks.eigh(Chunk(grid.backend, (), (), grid.dtype), vectors, own[0])
                grid.counter.add_flops(grid, flops(len(w), vectors))
                values = to_host(w)
        everyones = grid.world.allgather_objects(values)
        for rank, a in enumerate(these):
            held = held_by(grid, rank, v[0], a.shape) if vectors else None
            copy = None if held is None else combine(grid, a.shape, Term(held))
            solved.append((everyones[rank], copy))
    return solved
