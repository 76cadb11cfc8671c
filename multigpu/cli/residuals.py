"""Backward errors, |b - a x| / (|a| |x| + |b|) in the infinity norm, found on the workers."""

from __future__ import annotations

from functools import partial

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.reducing import along
from multigpu.backend.select import to_host
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import (
    measure,
    read,
)
from multigpu.dense.blas.product import product
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.dense.solvers.mixed import MIRRORS
from multigpu.files.blocks import Notes
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.data.regions import Region


def check(
    error: float,
    n: int,
    dtype: DType,
    advice: str,
    name: str = "backward error",
    allowed: float = 0,
) -> float:
    """Refuse an error that exceeds rounding by more than is `allowed`."""
    limit = min(32 * max(n, 16) * float(np.finfo(dtype).eps), 0.01) + allowed
    if not error <= limit:
        raise np.linalg.LinAlgError(
            f"the {name} is {error:.1e}, above the limit of {limit:.1e}; {advice}"
        )
    return error


def _as_solved(grid: Grid, a: Tiled, assume_a: str) -> Tiled:
    """Return the matrix that the factorization sees."""
    mirror = MIRRORS[assume_a]
    return read(grid, a, mirror).matrix if mirror else a


def _cost(a: Array, assume_a: str, copies: int) -> Cost:
    return Cost(a.shape, copies + (assume_a != "gen"), 0, "in place")


def row_sums(a: Array, assume_a: str) -> Array:
    function, cost = partial(_row_sums, assume_a), _cost(a, assume_a, 0)
    context = Context.of(a, block=None)
    return context.run("matmul", function, a, cost=cost, results=[Result((len(a),))]).arrays[0]


def _row_sums(assume_a: str, grid: Grid, a: Tiled) -> Output:
    ones = Chunked.replicated(np.ones(a.shape[0], grid.dtype))
    return Output([product(grid, _as_solved(grid, a, assume_a), ones)])


def of_dense(a: Array, assume_a: str, x: Array, b: Array) -> float:
    """Return the worst backward error over the columns."""
    if not x.size:
        return 0.0
    context = Context.of(a, block=None)._replace(dtype=np.result_type(common_dtype(x), np.float64))
    function = partial(_backward_error, assume_a)
    return context.run("residual", function, a, x, b, cost=_cost(a, assume_a, 1)).note


def _backward_error(assume_a: str, grid: Grid, a: Tiled, x: Tiled, b: Tiled) -> Output:
    of_x, of_b = (measure(combine(grid, v.shape, Term(v))) for v in (x, b))
    if not np.isfinite(of_x.largest).all():
        raise grid.failure(np.linalg.LinAlgError(f"the solution overflows {x.dtype}; scale A or B"))
    transposed = combine(grid, a.shape, Term(_as_solved(grid, a, assume_a), trans="T"))
    norm = measure(transposed).one_norm
    ax = product(grid, transposed, x, ("T", "N"))
    sizes = measure(combine(grid, x.shape, Term(b), Term(ax, -1)))
    with np.errstate(all="ignore"):
        scale = norm * of_x.largest + of_b.largest
        errors = np.where(np.isnan(sizes.sums), np.nan, sizes.largest) / np.where(scale, scale, 1)
    return Output(note=float(errors.max()))


def of_tridiagonal(
    axis: int, periodic: bool, backend: Backend, region: Region, *chunks: Array
) -> Notes:
    """The chunks are x, dl, d, du and b. Systems whose x is not finite are only counted."""
    xp, dtype = backend.xp, chunks[0].dtype
    if not chunks[0].size:
        return {"backward_error": 0.0, "not_finite": 0}
    wide = np.result_type(dtype, np.float64)
    x, dl, d, du, b = (
        xp.moveaxis(backend.asarray(v).astype(wide, copy=False), axis, -1) for v in chunks
    )
    n = x.shape[-1]
    terms = [
        (np.s_[:], d, np.s_[:]),
        (np.s_[1:], dl[..., 1:] if dl.shape[-1] == n else dl, np.s_[:-1]),
        (np.s_[:-1], du[..., :-1] if du.shape[-1] == n else du, np.s_[1:]),
    ]
    if periodic:
        terms += [(np.s_[:1], dl[..., :1], np.s_[-1:]), (np.s_[-1:], du[..., -1:], np.s_[:1])]
    with np.errstate(all="ignore"):
        residual, sums = xp.broadcast_to(b, x.shape).copy(), xp.zeros(x.shape)
        for rows, coefficients, columns in terms:
            residual[..., rows] -= coefficients * x[..., columns]
            sums[..., rows] += xp.abs(coefficients)
        # A solution that has decayed to the edge of underflow has few digits, but is no failure.
        size = xp.maximum(xp.abs(x).max(axis=-1), float(np.finfo(dtype).tiny / np.finfo(dtype).eps))
        scale = sums.max(axis=-1) * size + xp.abs(b).max(axis=-1)
        errors = xp.abs(residual).max(axis=-1) / xp.where(scale == 0, 1, scale)
    finite = along("all", xp.isfinite(x), -1)
    worst = float(xp.where(finite, errors, 0).max())
    check(worst, n, dtype, "scale the systems, or use a wider dtype")
    return {"backward_error": worst, "not_finite": int((~to_host(finite)).sum())}
