"""The QR factorization, A = Q R, in reduced form."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any, Literal, overload

from multigpu.backend.protocol import STRICTLY_LOWER, UPPER, Array, Trans
from multigpu.dense.checks import check_matrix
from multigpu.dense.chunk import Chunk
from multigpu.dense.conditioning import rank_noise
from multigpu.dense.explicit_qr import Explicit
from multigpu.dense.factor import Factor
from multigpu.dense.householder import Reflections, factor_flops
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.dense.stored import Stored, by_columns
from multigpu.dense.sweeps import Sweep
from multigpu.dense.tsqr import Tree, is_tall
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.operands import as_operand, check_choice
from multigpu.runtime.execution.retry import one_operation


def factor_qr(on: Setting, a: Array, name: str = "a") -> Reflections | Tree:
    return (Tree if is_tall(on, a.shape) else Reflections)(on, a, name)


def conjugate(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


class QR(Factor[Reflections | Tree | Explicit]):
    """Factor a matrix into orthonormal columns and an upper triangle, and keep both where they are.

    With k = min(m, n), Q is (m, k) and R is (k, n). The diagonal of R may have either sign.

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
    >>> with mg.QR([[1, 0], [1, 1], [1, 2]]) as f:
    ...     f.solve([1, 3, 5]).round(12)
    array([1., 2.])
    """

    def __init__(self, a: Any, *, block: int | None = None) -> None:
        a = as_operand(a, "a")
        on = Setting.of(a, block=check_matrix(a, block, square=False))
        self._make(lambda: factor_qr(on, a), 4 / 3)
        self._triangle: Stored | None = None

    @property
    def Q(self) -> Array:
        """The orthonormal columns, as a new array each time."""
        return self._stored.q()

    @property
    def R(self) -> Array:
        """The upper triangle, as a new array each time."""
        return self._stored.r()

    def apply_q(
        self, c: Any, *, side: Literal["left", "right"] = "left", trans: Trans = "N"
    ) -> Array:
        """``op(Q) @ c``, or from the right ``c @ op(Q)``, without forming Q.

        op is nothing for "N", the transpose for "T" and the conjugate transpose for "C". `c` is a
        vector, a matrix or a stack.
        """
        check_choice("side", side, ("left", "right"))
        check_choice("trans", trans, ("N", "T", "C"))
        c, right = as_operand(c, "c"), side == "right"
        q_shape = self.shape[0], min(self.shape)
        # c @ op(Q) is the transpose of op(Q)^T @ c^T, and Q^T x the conjugate of Q^H conj(x).
        adjoint = (trans != "N") != right
        conjugated = trans == "T" if not right else trans != "T"
        rows, inner = q_shape[::-1] if adjoint else q_shape
        x = c.swapaxes(-2, -1) if right and c.ndim > 1 else c
        if not c.ndim or x.shape[-2:][0] != inner:
            raise ValueError(
                f"with side={side!r} and trans={trans!r}, c needs {inner} "
                f"{'columns' if right else 'rows'}, but Q and c have shapes {q_shape} and {c.shape}"
            )
        flip = conjugate if conjugated and self.dtype.kind == "c" else lambda x: x
        times = partial(
            self._stored.times, name="the transpose of c" if x is not c else "c", adjoint=adjoint
        )
        y = flip(by_columns(times, flip(x), rows, self._stored.executor, self.dtype))
        return finished(y.swapaxes(-2, -1) if x is not c else y)

    def solve(self, b: Any) -> Array:
        """The x that minimizes ``a @ x - b``, for b of shape (m,) or (..., m, k), and m >= n.

        Raises `SingularMatrixError` at a zero on the diagonal of R, and warns with
        `IllConditionedWarning` if the columns are dependent to working precision. Use `lstsq` then.
        """
        b, (m, n) = as_operand(b, "b"), self.shape
        if m < n:
            raise ValueError(f"a of shape {self.shape} has fewer rows than columns; use mg.lstsq")
        if not b.ndim or b.shape[-2:][0] != m:
            raise ValueError(
                f"b must have as many rows as a, but their shapes are {self.shape} and {b.shape}"
            )
        triangle = self._triangle = self._triangle or self._stored.triangle()
        triangle.check_diagonal()
        triangle.least_rcond = rank_noise(self.shape, self.dtype)

        def solve(sides: Array) -> Array:
            return triangle.solve(
                self._stored.times(sides, "b", adjoint=True), [Sweep(lower=False)]
            )

        return by_columns(solve, b, n, self._stored.executor, self.dtype)

    def close(self) -> None:
        """Free the factor's memory. Arrays already taken from it stay valid."""
        self._triangle = None
        super().close()


@overload
def qr(
    a: Any, *, mode: Literal["reduced"] = "reduced", block: int | None = None
) -> tuple[Array, Array]: ...
@overload
def qr(a: Any, *, mode: Literal["r"], block: int | None = None) -> Array: ...
@one_operation(8 / 3)
def qr(a: Any, *, mode: str = "reduced", block: int | None = None) -> Any:
    """(q, r) with ``a == q @ r``, or r alone with ``mode="r"``. See `QR`.

    `a` may be a stack (..., m, n).

    Examples
    --------
    >>> import multigpu as mg
    >>> abs(mg.qr([[3], [4]], mode="r"))
    array([[5.]])
    """
    check_choice("mode", mode, ("reduced", "r"))
    a = as_operand(a, "a")
    block = check_matrix(a, block, square=False, stack=True)
    if a.ndim > 2:
        (m, n), k = a.shape[-2:], min(a.shape[-2:])
        results = [Each((k, n))] if mode == "r" else [Each((m, k)), Each((k, n))]
        flops = len(results) * factor_flops(max(m, n), slice(0, k))
        *q, r = over_stack(_qr, [a], mode != "r", results=results, flops=flops)[0]
        return (*q, r) if q else r
    with closing(factor_qr(Setting.of(a, block=block), a)) as factor:
        return factor.r() if mode == "r" else (factor.q(last_use=True), factor.r())


def _qr(chunk: Chunk, with_q: bool, a: Array) -> tuple[list[Array], None]:
    backend, a = chunk.backend, chunk.load("a", a)
    (_, m, n), k, xp = a.shape, min(a.shape[1:]), chunk.backend.xp
    if not a.size:
        q, r = chunk.shaped(chunk.empty(m, k)), chunk.shaped(chunk.empty(k, n))
        return [q, r] if with_q else [r], None
    scales = chunk.normalize(a)
    tau = backend.geqrf_stack(a)[:, :, None]
    r = chunk.shaped(chunk.clear(a[:, :k] * scales[:, None, None], keep=UPPER))
    if not with_q:
        return [r], None
    # Q = (I - V T V^H) I[:, :k], with T as in `householder`
    eye = xp.eye(m, k, dtype=a.dtype)
    v = chunk.clear(a[:, :, :k], keep=STRICTLY_LOWER) + eye
    adjoint = v.conj().swapaxes(1, 2)
    y = chunk.copied(tau * adjoint[:, :, :k])
    backend.trsm_stack(chunk.copied(tau * (adjoint @ v)), y, lower=False, unit=True)
    return [chunk.shaped(eye - v @ y), r], None
