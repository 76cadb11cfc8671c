"""Backward errors, |b - a x| / (|a| |x| + |b|) in the infinity norm, found on the workers."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.dense.combination import Term, combine
from multigpu.dense.measures import measure, read
from multigpu.dense.mixed import MIRRORS
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.files.blocks import Notes
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.data.regions import Region


def check(error: float, n: int, dtype: DType, advice: str) -> float:
    limit = min(32 * max(n, 16) * float(np.finfo(dtype).eps), 0.01)
    if not error <= limit:
        raise np.linalg.LinAlgError(
            f"the backward error is {error:.1e}, above the limit of {limit:.1e}; {advice}"
        )
    return error


def _as_solved(on: Setting, a: Array, assume_a: str) -> Array:
    """The matrix that the factorization sees."""
    mirror = MIRRORS[assume_a]
    return read(on, a, mirror).array if mirror else a


def row_sums(a: Array, assume_a: str) -> Array:
    on = Setting.of(a, block=None)
    return product(on, _as_solved(on, a, assume_a), np.ones((len(a), 1), on.dtype))[:, 0]


def of_dense(a: Array, assume_a: str, x: Array, b: Array) -> float:
    """The worst over the columns."""
    if not x.size:
        return 0.0
    on = Setting.of(a, block=None)._replace(dtype=np.result_type(common_dtype(x), np.float64))
    x, b = (v[:, None] if v.ndim == 1 else v for v in (x, b))
    of_x, of_b = (measure(on, combine(on, v.shape, Term(v))).largest for v in (x, b))
    if not np.isfinite(of_x).all():
        raise np.linalg.LinAlgError(f"the solution overflows {x.dtype}; scale A or B")
    whole = _as_solved(on, a, assume_a)
    transposed = whole if assume_a == "sym" else combine(on, a.shape, Term(whole, trans="T"))
    norm = measure(on, transposed).one_norm
    residual = combine(on, x.shape, Term(b), Term(product(on, transposed, x, ("T", "N")), -1))
    sizes = measure(on, residual)
    with np.errstate(all="ignore"):
        scale = norm * of_x + of_b
        errors = np.where(np.isnan(sizes.sums), np.nan, sizes.largest) / np.where(scale, scale, 1)
    return float(errors.max())


def of_tridiagonal(
    axis: int, periodic: bool, backend: Backend, region: Region, *chunks: Array
) -> Notes:
    """From x, dl, d, du and b. Systems whose x is not finite are counted, and left out."""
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
    finite = xp.isfinite(x).all(axis=-1)
    worst = float(xp.where(finite, errors, 0).max())
    check(worst, n, dtype, "scale the systems, or use a wider dtype")
    return {"backward_error": worst, "not_finite": int((~finite).sum())}
