"""Noticing that a matrix is singular to working precision, at the cost of a few more columns.

Random right-hand sides ride along with the caller's. Their solutions overstate the 1-norm of the
inverse; only if that looks bad does one step of Hager's estimator (SIAM J. Sci. Stat. Comput. 5,
1984) follow, which understates it, and is sharp for a matrix that is nearly singular.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.errors import IllConditionedWarning
from multigpu.runtime.monitoring.warning import warn

PROBES = 4
MARGIN = 100
"""All four probes miss the worst direction by this factor about once in 10^8 matrices."""


def scale_for(norm: float, dtype: DType) -> float:
    """Return a size at which probes and their solutions are in range for a matrix of `norm`."""
    return min(norm, float(np.finfo(dtype).max)) ** 0.5 or 1.0


def probes_for(n: int, norm: float, dtype: DType) -> Array:
    values = scale_for(norm, dtype) * np.random.default_rng(0).standard_normal((PROBES, n))
    return values.T.astype(dtype)


def looks_singular(growth: float, least_rcond: float) -> bool:
    """`growth` is the largest 1-norm of a probe's solution, for a matrix of norm 1."""
    return not growth * least_rcond * MARGIN < 1


def warn_if_ill_conditioned(rcond: float, least: float, batch_index: tuple[int, ...] = ()) -> None:
    if not rcond >= least:
        which = f"matrix {batch_index}" if batch_index else "the matrix"
        warn(
            f"{which} is singular to working precision (reciprocal condition about {rcond:.1e}), "
            "so the solution may have no correct digit; scale its rows and columns, add to its "
            "diagonal, or use a wider dtype",
            IllConditionedWarning,
        )
