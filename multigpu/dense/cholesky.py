"""The Cholesky factorization, A = L L^H."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import LOWER, Array, Backend
from multigpu.dense import stacks
from multigpu.dense.checks import check_matrix
from multigpu.dense.columns import Column
from multigpu.dense.extraction import Triangle
from multigpu.dense.factor import Factor
from multigpu.dense.schedule import Method
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import CHOLESKY_SWEEPS
from multigpu.errors import NotPositiveDefiniteError
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


def factor_panel(backend: Backend, column: Column) -> None:
    # A[k, k] = L[k, k] L[k, k]^H
    if (failed := backend.potrf(column.diagonal)) is not None:
        raise NotPositiveDefiniteError(column.start + failed)
    # L[k+1:, k] = A[k+1:, k] L[k, k]^-H
    if column.top + len(column.data) > column.stop:
        backend.trsm(column.diagonal, column.below, lower=True, trans="C", right=True)


def apply_panel(backend: Backend, panel: Column, column: Column) -> None:
    top, rest = panel.rows(column.start, column.stop), panel.rows(column.stop)
    # A[j, j] -= L[j, k] L[j, k]^H
    backend.herk(top, out=column.diagonal)
    # A[j+1:, j] -= L[j+1:, k] L[j, k]^H
    backend.gemm(rest, top, trans_b="C", out=column.below)


def factor_flops(n: int, k: slice) -> float:
    width = k.stop - k.start
    return width**2 * (width / 3 + n - k.stop)


def apply_flops(n: int, k: slice, j: slice) -> float:
    return (k.stop - k.start) * (j.stop - j.start) * (2 * n - j.start - j.stop)


CHOLESKY = Method(
    "cholesky", LOWER, factor_panel, apply_panel, factor_flops, apply_flops, blocked_from=20480
)


class Cholesky(Factor[Stored]):
    """Factor a Hermitian positive definite matrix, and keep the factor where it was made.

    Parameters
    ----------
    a : (n, n)
        Only its lower triangle is read.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    NotPositiveDefiniteError
        With the first pivot that is not positive.
    ValueError
        If the lower triangle holds NaN or infinity.

    Examples
    --------
    >>> import multigpu as mg
    >>> with mg.Cholesky([[4, 2], [2, 10]]) as f:
    ...     f.solve([8, 22])
    array([1., 2.])
    """

    def __init__(self, a: Any, *, block: int | None = None) -> None:
        a = as_operand(a, "a")
        on = Setting.of(a, block=check_matrix(a, block, square=True))
        self._make(lambda: Stored.factor(on, CHOLESKY, a), 1 / 3)

    @property
    def L(self) -> Array:
        """The lower triangular factor, as a new array each time."""
        return self._stored.triangle(Triangle(lower=True))

    def solve(self, b: Any) -> Array:
        """The x with ``a @ x == b``, for b of shape (n,) or (..., n, k).

        Warns with `IllConditionedWarning` if `a` is singular to working precision.
        """
        return self._stored.solve(b, CHOLESKY_SWEEPS)

    def inv(self) -> Array:
        """The inverse of `a`. Warns as `solve` does."""
        return self._stored.inverse(CHOLESKY_SWEEPS)

    def logdet(self) -> np.floating[Any]:
        """The logarithm of the determinant of `a`."""
        diagonal = self._stored.summary().diagonal.real
        return diagonal.dtype.type(2 * np.log(diagonal, dtype=np.float64).sum())


@one_operation()
def cholesky(a: Any, *, upper: bool = False, block: int | None = None) -> Array:
    """The Cholesky factor L with ``a == L @ L^H``, or with `upper`, L^H. See `Cholesky`.

    The lower triangle of `a` is read in either case. `a` may be a stack (..., n, n).

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.cholesky([[4, 2], [2, 10]])
    array([[2., 0.],
           [1., 3.]])
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=True, stack=True)
    if a.ndim > 2:
        n = a.shape[-1]
        return over_stack(
            stacks.cholesky, [a], bool(upper), results=[Each((n, n))], flops=n**3 / 3
        )[0][0]
    with Cholesky(a, block=block) as factor:
        return factor._stored.triangle(Triangle(lower=True, adjoint=bool(upper)))
