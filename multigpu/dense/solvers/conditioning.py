"""Estimating the condition number, and the rounding error that can hide a matrix's rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from multigpu.backend.protocol import Array, DType, Trans
from multigpu.batched.probes import scale_for


def estimate_rcond(
    solve: Callable[[Array, Trans], Array], n: int, norm: float, dtype: DType
) -> float:
    """Use all of Hager's iteration, and the further test vector of Higham (ACM TOMS 14, 1988).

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

    alternating, others = np.linspace(1, 2, n) * (-1) ** np.arange(n), list[float]()

    def forward(x: Array) -> Array:
        if others:
            return inverse("N", x)
        y = inverse("N", np.column_stack([x, alternating]))  # It rides along with the first solve.
        others.append(np.abs(y[:, 1]).sum() / np.abs(alternating).sum())
        return y[:, 0]

    try:
        operator = LinearOperator((n, n), forward, partial(inverse, "C"), dtype=dtype)
        estimate = onenormest(operator, t=1)
    except OverflowError:
        return 0
    return float(scale / norm / max(estimate, *others))


def rank_noise(shape: tuple[int, int], dtype: DType) -> float:
    """Return the most that QR leaves of a zero singular value, as a fraction of the largest."""
    return float(np.finfo(dtype).eps) * min(max(shape), 64 + 4 * min(shape) ** 0.5)
