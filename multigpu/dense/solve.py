"""Linear systems in one call."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any, Literal

from multigpu.backend.protocol import LOWER, STRICTLY_LOWER, STRICTLY_UPPER, UPPER, Array, Trans
from multigpu.dense import mixed, stacks
from multigpu.dense.checks import check_matrix, check_sides
from multigpu.dense.cholesky import CHOLESKY
from multigpu.dense.indefinite import Indefinite
from multigpu.dense.lu import PIVOTED_LU
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import CHOLESKY_SWEEPS, Sweep, lu_sweeps
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.operands import as_operand, check_choice
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def solve(
    a: Any,
    b: Any,
    *,
    assume_a: Literal["gen", "pos", "sym", "her"] = "gen",
    precision: Literal["full", "mixed"] = "full",
    block: int | None = None,
) -> Array:
    """The x with ``a @ x == b``. To reuse the factorization, see `LU`, `Cholesky` and `LDL`.

    Parameters
    ----------
    a : (..., n, n)
    b : (n,) or (..., n, k)
        The leading axes of stacks broadcast.
    assume_a
        "pos" for a Hermitian positive definite matrix, "her" for any Hermitian one, and "sym" for
        a symmetric one. Of these only the lower triangle is read.
    precision
        "mixed" factors a double-precision matrix in single precision, and refines the solution to
        the backward error of "full". As soon as that stalls, it starts again as "full".
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    SingularMatrixError, NotPositiveDefiniteError
        With the pivot at which the factorization broke down.
    ValueError
        If the entries that are read hold NaN or infinity.

    Warns
    -----
    IllConditionedWarning
        If `a` is singular to working precision.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.solve([[0, 1], [2, 0]], [3, 4])
    array([2., 3.])
    """
    check_choice("assume_a", assume_a, ("gen", "pos", "sym", "her"))
    check_choice("precision", precision, ("full", "mixed"))
    a, b, block = _system(a, b, block)
    if a.ndim > 2:
        flops = a.shape[-1] ** 3 * (1 / 3 if assume_a == "pos" else 2 / 3)
        x, reports = _over_stack(stacks.solve, a, b, assume_a, flops=flops)
        stacks.warn_of_worst(reports, x.dtype)
        return x
    on = Setting.of(a, b, block=block)
    if precision == "mixed" and mixed.pays(on, b):
        if (
            x := on.run("solve", lambda: mixed.solve_mixed(on, assume_a, a, b), len(a) ** 3 / 3)
        ) is not None:
            return x
        logging.getLogger("multigpu").info("multigpu: refinement failed, so solving in full")
    if assume_a in ("sym", "her"):
        with closing(
            Indefinite(on, a, "T" if assume_a == "sym" else "C", one_solve=True)
        ) as indefinite:
            return indefinite.solve(b)
    method, sweeps = (CHOLESKY, CHOLESKY_SWEEPS) if assume_a == "pos" else (PIVOTED_LU, lu_sweeps())
    with closing(Stored.factor(on, method, a)) as factor:
        return factor.solve(b, sweeps)


@one_operation()
def solve_triangular(
    a: Any,
    b: Any,
    *,
    lower: bool = False,
    trans: Trans = "N",
    unit_diagonal: bool = False,
    block: int | None = None,
) -> Array:
    """The x with ``op(a) @ x == b``, reading one triangle of `a`.

    Parameters
    ----------
    a : (..., n, n)
    b : (n,) or (..., n, k)
        The leading axes of stacks broadcast.
    lower
        Which triangle is read.
    trans
        op is nothing for "N", the transpose for "T" and the conjugate transpose for "C".
    unit_diagonal
        Whether to take the diagonal as ones, without reading it.
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    SingularMatrixError
        With the first zero on the diagonal.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.solve_triangular([[2, 0], [1, 1]], [4, 5], lower=True)
    array([2., 3.])
    """
    check_choice("trans", trans, ("N", "T", "C"))
    a, b, block = _system(a, b, block)
    bands = (STRICTLY_UPPER, STRICTLY_LOWER) if unit_diagonal else (UPPER, LOWER)
    band, sweep = bands[bool(lower)], Sweep(bool(lower), trans, bool(unit_diagonal))
    if a.ndim > 2:
        return _over_stack(stacks.solve_triangular, a, b, band, sweep, flops=a.shape[-1] ** 2)[0]
    with closing(Stored.as_given(Setting.of(a, b, block=block), a, band)) as triangle:
        if not unit_diagonal:
            triangle.check_diagonal()
        return triangle.solve(b, [sweep], check_condition=False)


def _system(a: Any, b: Any, block: int | None) -> tuple[Array, Array, int | None]:
    a, b = as_operand(a, "a"), as_operand(b, "b")
    check_sides(a.shape, b)
    return a, b, check_matrix(a, block, square=True, stack=True)


def _over_stack(
    function: Callable[..., Any], a: Array, b: Array, *options: object, flops: float
) -> tuple[Array, list[Any]]:
    sides = b[:, None] if b.ndim == 1 else b
    (x,), reports = over_stack(
        function, [a, sides], *options, results=[Each(sides.shape[-2:])], flops=flops
    )
    return finished(x[..., 0]) if b.ndim == 1 else x, reports
