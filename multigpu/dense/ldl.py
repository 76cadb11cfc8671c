"""Symmetric and Hermitian matrices that need not be definite."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.checks import check_matrix, check_sides
from multigpu.dense.factor import Factor
from multigpu.dense.indefinite import Indefinite
from multigpu.dense.setting import Setting
from multigpu.runtime.data.operands import as_operand


class LDL(Factor[Indefinite]):
    """Factor a Hermitian or complex symmetric matrix, and keep the factor where it was made.

    A singular matrix is accepted; solving with it raises. The factor holds a copy of the matrix.

    Parameters
    ----------
    a : (n, n)
        Only its lower triangle is read.
    hermitian
        False for a complex matrix that equals its transpose.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    ValueError
        If the lower triangle holds NaN or infinity.

    Examples
    --------
    >>> import multigpu as mg
    >>> with mg.LDL([[0, 2], [2, 0]]) as f:
    ...     f.solve([4, 6]), f.inertia
    (array([3., 2.]), (1, 1, 0))
    """

    def __init__(self, a: Any, *, hermitian: bool = True, block: int | None = None) -> None:
        a = as_operand(a, "a")
        on = Setting.of(a, block=check_matrix(a, block, square=True))
        self._hermitian = bool(hermitian) or on.dtype.kind != "c"
        self._make(lambda: Indefinite(on, a, "C" if self._hermitian else "T"), 1 / 3)
        self._inertia: tuple[int, int, int] | None = None

    def solve(self, b: Any) -> Array:
        """The x with ``a @ x == b``, for b of shape (n,) or (..., n, k).

        Raises `SingularMatrixError` at a zero pivot, and warns with `IllConditionedWarning` if `a`
        is singular to working precision.
        """
        b = as_operand(b, "b")
        check_sides(self.shape, b)
        return self._stored.solve(b)

    def inv(self) -> Array:
        """The inverse of `a`. Raises and warns as `solve` does."""
        return self._stored.inverse()

    def slogdet(self) -> tuple[np.inexact[Any], np.floating[Any]]:
        """The determinant's sign and the logarithm of its modulus: (0, -inf) if `a` is singular."""
        return self._stored.slogdet()

    @property
    def inertia(self) -> tuple[int, int, int]:
        """How many eigenvalues are positive, negative and zero.

        One counts as zero up to 8 sqrt(n) epsilon times the largest in modulus.
        """
        if not self._hermitian:
            raise ValueError(
                "a complex symmetric matrix has no inertia: its eigenvalues are complex"
            )
        if self._inertia is None or self._stored.closed:
            self._inertia = self._stored.inertia()
        return self._inertia
