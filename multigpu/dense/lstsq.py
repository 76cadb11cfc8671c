"""Least squares of any shape and rank: QR, and then the SVD of the triangle."""

from __future__ import annotations

from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.checks import check_matrix
from multigpu.dense.combination import Term, combine, from_host
from multigpu.dense.conditioning import rank_noise
from multigpu.dense.measures import measure, scales_for
from multigpu.dense.product import product
from multigpu.dense.qr import conjugate, factor_qr
from multigpu.dense.setting import Setting
from multigpu.dense.svd import decompose
from multigpu.runtime.data.arrays import finished, to_numpy
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def lstsq(
    a: Any, b: Any, *, rcond: float | None = None, block: int | None = None
) -> tuple[Array, Array, int, Array]:
    """The shortest x among those that minimize ``a @ x - b``, as `numpy.linalg.lstsq`.

    Parameters
    ----------
    a : (m, n)
    b : (m,) or (m, k)
    rcond
        Singular values up to this fraction of the largest count as zero. If it is negative, it is
        epsilon. By default it is max(m, n) epsilon, but in single precision, where that would
        discard too much, at most (64 + 4 sqrt(min(m, n))) epsilon.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Returns
    -------
    x : (n,) or (n, k)
    residuals : (1,), (k,) or (0,)
        The squared norm of each residual. Empty unless the rank is n and m > n.
    rank : int
    s : (min(m, n),)
        The singular values of `a`.

    Examples
    --------
    >>> import multigpu as mg
    >>> x, residuals, rank, s = mg.lstsq([[1, 1], [1, 1], [1, 1]], [1, 2, 3])
    >>> x.round(12), rank
    (array([1., 1.]), 1)
    """
    a, b = as_operand(a, "a"), as_operand(b, "b")
    block = check_matrix(a, block, square=False)
    if b.ndim not in (1, 2) or len(b) != len(a):
        raise ValueError(
            "b must be a vector or a matrix with as many rows as a, "
            f"but their shapes are {a.shape} and {b.shape}"
        )
    if rcond is not None and (not isinstance(rcond, Real) or np.isnan(rcond)):
        raise ValueError(f"rcond must be a number or None, not {rcond!r}")
    on = Setting.of(a, b, block=block)
    eps = float(np.finfo(on.dtype).eps)
    default = max(rank_noise(a.shape, on.dtype), max(a.shape) * float(np.finfo(float).eps))
    cutoff = default if rcond is None else eps if rcond < 0 else float(rcond)
    x, residuals, rank, s = on.run(
        "lstsq",
        lambda: _lstsq(on, a, b[:, None] if b.ndim == 1 else b, cutoff),
        2 * a.size * min(a.shape) + 14 * min(a.shape) ** 3,
    )
    return finished(x[:, 0]) if b.ndim == 1 else x, residuals, rank, s


def _lstsq(on: Setting, a: Array, b: Array, cutoff: float) -> tuple[Array, Array, int, Array]:
    (m, n), real = a.shape, np.finfo(on.dtype).dtype
    b = combine(on, b.shape, Term(b))
    scales, wide = scales_for(measure(on, b, "b").largest, on.dtype), m < n
    if (scales != 1).any():
        b = combine(on, b.shape, Term(b, scales))
    with closing(factor_qr(on, a.T, "the transpose of a") if wide else factor_qr(on, a)) as factor:
        # A = Q U S V^H, or if it is wide, A = U S V^H Q^T
        u, s, vh = decompose(on, factor.r().T if wide else factor.r(), vectors=True)
        values = to_numpy(s).astype(np.float64)
        rank = int((values > cutoff * values.max(initial=0)).sum())
        unit = scales_for(values.max(initial=0), on.dtype)
        inverses = np.r_[1 / (unit * values[:rank]), np.zeros(len(values) - rank)]
        c = b if wide else factor.times(b, "b", adjoint=True)
        v = combine(on, vh.shape, Term(vh, inverses, trans="C"))
        x = product(on, v, product(on, u, c, ("C", "N")))
        with np.errstate(over="ignore"):
            x = x if (scales == unit).all() else combine(on, x.shape, Term(x, unit / scales))
        residuals = np.empty(0)
        if wide:
            x = finished(conjugate(factor.times(conjugate(x), "x", adjoint=False)))
        elif rank == n < m:
            fitted = factor.times(c, "b", adjoint=False)
            errors = combine(on, b.shape, Term(b), Term(fitted, -1))
            with np.errstate(over="ignore"):
                residuals = (measure(on, errors).squares / scales / scales).astype(real)
    return x, from_host(on, residuals.astype(real)), rank, s
