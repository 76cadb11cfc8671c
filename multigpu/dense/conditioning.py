"""Noticing that a matrix is singular to working precision, at the cost of a few more columns.

Random right-hand sides ride along with the caller's. Their solutions overstate the 1-norm of the
inverse; only if that looks bad does one step of Hager's estimator (SIAM J. Sci. Stat. Comput. 5,
1984) follow, which understates it, and is sharp for a matrix that is nearly singular.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType, Trans
from multigpu.backend.select import to_host
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.monitoring.warning import warn

PROBES = 4
MARGIN = 100
"""All four probes miss the worst direction by this factor about once in 10^8 matrices."""


class Suspicion(NamedTuple):
    norm: float
    """Of the matrix."""
    growth: float
    """The largest 1-norm of a probe's solution, for a matrix of norm 1."""
    signs: Array
    """Of that solution, on the host."""


def fill_probes(backend: Backend, out: Array, norm: float) -> float:
    """Returns their scale, which keeps them and their solutions in range for a matrix of `norm`."""
    scale = scale_for(norm, out.dtype)
    values = scale * np.random.default_rng(0).standard_normal(out.shape[::-1])
    out[...] = backend.asarray(values.T.astype(out.dtype))
    return scale


def scale_for(norm: float, dtype: DType) -> float:
    return min(norm, float(np.finfo(dtype).max)) ** 0.5 or 1.0


def inspect_probes(x: Array, scale: float, norm: float, eps: float) -> Suspicion | None:
    x = to_host(x)
    with np.errstate(all="ignore"):
        sums = np.abs(x).sum(axis=0, dtype=np.float64)
        growth = float(sums.max() * (norm / scale))
        if growth * eps * MARGIN < 1:
            return None
        return Suspicion(norm, growth, np.nan_to_num(np.sign(x[:, sums.argmax()])))


def estimate_rcond(
    solve: Callable[[Array, Trans], Array], n: int, norm: float, dtype: DType
) -> float:
    """By the whole of Hager's iteration, and the further test vector of Higham (ACM TOMS 14, 1988).

    `solve` takes and returns host arrays.
    """
    from scipy.sparse.linalg import LinearOperator, onenormest

    if not n:
        return 1
    scale = scale_for(norm, dtype)

    def inverse(trans: Trans, x: Array) -> Array:
        y = solve((scale * x).astype(dtype), trans)
        if not np.isfinite(y).all():
            raise OverflowError
        return y.astype(np.result_type(dtype, np.float64))

    forward, backward = partial(inverse, "N"), partial(inverse, "C")
    alternating = np.linspace(1, 2, n) * (-1) ** np.arange(n)
    try:
        estimate = onenormest(LinearOperator((n, n), forward, backward, dtype=dtype), t=1)
        other = np.abs(forward(alternating)).sum() / np.abs(alternating).sum()
    except OverflowError:
        return 0
    return float(scale / norm / max(estimate, other))


def rank_noise(shape: tuple[int, int], dtype: DType) -> float:
    """The most that QR leaves of a singular value that is zero, as a fraction of the largest."""
    return float(np.finfo(dtype).eps) * min(max(shape), 64 + 4 * min(shape) ** 0.5)


def warn_if_ill_conditioned(rcond: float, least: float, batch_index: tuple[int, ...] = ()) -> None:
    if not rcond >= least:
        which = f"matrix {batch_index}" if batch_index else "the matrix"
        warn(
            f"{which} is singular to working precision (reciprocal condition about {rcond:.1e}), "
            "so the solution may have no correct digit; scale its rows and columns, add to its "
            "diagonal, or use a wider dtype",
            IllConditionedWarning,
        )
