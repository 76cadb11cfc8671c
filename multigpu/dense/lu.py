"""The LU factorization with partial pivoting, A[perm] = L U."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.cpu.lapack import row_order
from multigpu.backend.protocol import WHOLE, Array, Backend, Trans
from multigpu.dense import stacks
from multigpu.dense.checks import check_matrix
from multigpu.dense.columns import Column
from multigpu.dense.conditioning import estimate_rcond
from multigpu.dense.extraction import Summary, Triangle
from multigpu.dense.factor import Factor
from multigpu.dense.schedule import Method
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import lu_sweeps
from multigpu.runtime.data.arrays import to_numpy
from multigpu.runtime.data.operands import as_operand, check_choice
from multigpu.runtime.execution.retry import one_operation


def factor_panel(backend: Backend, column: Column) -> None:
    # P A[k:, k] = L[k:, k] U[k, k], with pivots from the whole height
    column.swaps, zero = backend.getrf(column.rows(column.start))
    column.zero_pivot = None if zero is None else column.start + zero


def apply_panel(backend: Backend, panel: Column, column: Column) -> None:
    top = column.rows(panel.start, panel.stop)
    backend.swap_rows(column.rows(panel.start), panel.swaps)
    # U[k, j] = L[k, k]^-1 A[k, j]
    backend.trsm(panel.diagonal, top, lower=True, unit=True)
    # A[k+1:, j] -= L[k+1:, k] U[k, j]
    backend.gemm(panel.below, top, out=column.rows(panel.stop))


def factor_flops(m: int, k: slice) -> float:
    width = k.stop - k.start
    return width**2 * (m - k.start - width / 3)


def apply_flops(m: int, k: slice, j: slice) -> float:
    return (k.stop - k.start) * (j.stop - j.start) * (2 * m - k.start - k.stop)


PIVOTED_LU = Method(
    "lu", WHOLE, factor_panel, apply_panel, factor_flops, apply_flops, blocked_from=12288
)


class LU(Factor[Stored]):
    """Factor a matrix with partial pivoting, and keep the factors where they were made.

    ``a[f.perm] == f.L @ f.U``. A singular matrix is accepted; solving with it raises.

    Parameters
    ----------
    a : (m, n)
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    ValueError
        If `a` holds NaN or infinity.

    Examples
    --------
    >>> import multigpu as mg
    >>> with mg.LU([[0, 1], [2, 0]]) as f:
    ...     f.perm, f.solve([3, 4])
    (array([1, 0]), array([2., 3.]))
    """

    def __init__(self, a: Any, *, block: int | None = None) -> None:
        a = as_operand(a, "a")
        on = Setting.of(a, block=check_matrix(a, block, square=False))
        self._make(lambda: Stored.factor(on, PIVOTED_LU, a), 2 / 3)

    @property
    def perm(self) -> Array:
        """The order of the rows, on the host."""
        return row_order(self._stored.summary().pivots, self.shape[0])

    @property
    def L(self) -> Array:
        """The unit lower triangular factor, (m, min(m, n)), as a new array each time."""
        return self._stored.triangle(Triangle(lower=True, unit=True), self._stored.summary().pivots)

    @property
    def U(self) -> Array:
        """The upper triangular factor, (min(m, n), n), as a new array each time."""
        return self._stored.triangle(Triangle(lower=False))

    def solve(self, b: Any, *, trans: Trans = "N") -> Array:
        """The x with ``op(a) @ x == b``, for b of shape (n,) or (..., n, k).

        op is nothing for "N", the transpose for "T" and the conjugate transpose for "C". Raises
        `SingularMatrixError` at a zero pivot, and warns with `IllConditionedWarning` if `a` is
        singular to working precision.
        """
        check_choice("trans", trans, ("N", "T", "C"))
        return self._stored.solve(b, lu_sweeps(trans))

    def inv(self) -> Array:
        """The inverse of `a`. Raises and warns as `solve` does."""
        return self._stored.inverse(lu_sweeps())

    def rcond(self) -> np.floating[Any]:
        """The reciprocal of the condition number in the 1-norm, estimated by a few solves.

        It is never too small, and seldom more than three times too large. 0 if `a` is singular.
        """
        summary, real = self._square("a condition number"), np.finfo(self.dtype).dtype.type
        if not summary.diagonal.all():
            return real(0)

        def solve(b: Array, trans: Trans) -> Array:
            return to_numpy(self._stored.solve(b, lu_sweeps(trans), check_condition=False))

        return real(estimate_rcond(solve, self.shape[0], summary.norms.max(initial=0), self.dtype))

    def slogdet(self) -> tuple[np.inexact[Any], np.floating[Any]]:
        """The determinant's sign and the logarithm of its modulus: (0, -inf) if `a` is singular."""
        return self._square("a determinant").slogdet()

    def _square(self, wanted: str) -> Summary:
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"{wanted} needs a square matrix, not shape {self.shape}")
        return self._stored.summary()


@one_operation()
def lu(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array]:
    """(p, l, u) with ``a == l[p] @ u``, as SciPy's with ``p_indices=True``. See `LU`.

    `p` is on the host, and is the inverse of `LU.perm`. `a` may be a stack (..., m, n).

    Examples
    --------
    >>> import multigpu as mg
    >>> p, l, u = mg.lu([[1, 2], [2, 2]])
    >>> l[p] @ u
    array([[1., 2.],
           [2., 2.]])
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=False, stack=True)
    if a.ndim > 2:
        (m, n), k = a.shape[-2:], min(a.shape[-2:])
        flops = factor_flops(max(m, n), slice(0, k))
        (l, u), parts = over_stack(
            stacks.lu, [a], results=[Each((m, k)), Each((k, n))], flops=flops
        )
        p = np.empty(a.shape[:-1], np.int64)
        for region, part in parts:
            p[region] = part
        return p, l, u
    with LU(a, block=block) as factor:
        return np.argsort(factor.perm), factor.L, factor.U
