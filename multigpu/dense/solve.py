"""Linear systems in one call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any, Literal

import numpy as np

from multigpu.backend.protocol import (
    LOWER,
    STRICTLY_LOWER,
    STRICTLY_UPPER,
    UPPER,
    Array,
    Backend,
    Trans,
)
from multigpu.dense import cholesky, lu, stacks
from multigpu.dense.checks import check_matrix, check_sides
from multigpu.dense.columns import Column, Shard
from multigpu.dense.conditioning import warn_if_ill_conditioned
from multigpu.dense.factor import Stored
from multigpu.dense.loading import Reading, load_columns
from multigpu.dense.schedule import choose_layout
from multigpu.dense.spreading import over_stack
from multigpu.dense.substitution import Sweep
from multigpu.errors import SingularMatrixError
from multigpu.runtime.operands import as_operand, check_choice, common_dtype
from multigpu.runtime.plan import Plan
from multigpu.runtime.site import site_of


def solve(
    a: Any, b: Any, *, assume_a: Literal["gen", "pos"] = "gen", block: int | None = None
) -> Array:
    """The x with ``a @ x == b``. To reuse the factorization, see `LU` and `Cholesky`.

    Parameters
    ----------
    a : (..., n, n)
    b : (n,) or (..., n, k)
        The leading axes of stacks broadcast.
    assume_a
        "pos" for a Hermitian positive definite matrix, of which only the lower triangle is read.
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
    check_choice("assume_a", assume_a, ("gen", "pos"))
    a, b, block = _system(a, b, block)
    if a.ndim > 2:
        flops = a.shape[-1] ** 3 * (1 / 3 if assume_a == "pos" else 2 / 3)
        x, reports = _over_stack(stacks.solve, a, b, assume_a == "pos", flops=flops)
        if worst := min(filter(None, reports), default=None):
            warn_if_ill_conditioned(worst.rcond, x.dtype, worst.batch_index)
        return x
    method, sweeps = (
        (cholesky.CHOLESKY, cholesky.SWEEPS)
        if assume_a == "pos"
        else (lu.PIVOTED_LU, lu.sweeps("N"))
    )
    with closing(Stored.factor(method, a, block, b)) as factor:
        return factor.solve(b, sweeps)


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
    site, reading = site_of(a, b), Reading("a", band, common_dtype(a, b))

    def store(plan: Plan) -> Stored:
        source = plan.source(a)
        layout = choose_layout(plan, source, a.shape, block)
        plan.reserve({w: reading.nbytes(layout, layout.columns_of(w)) for w in layout.workers})
        shards = [load_columns(plan, source, layout, reading, [j], []) for j in range(layout.count)]
        columns = [plan.call(_keep, s, j, on=layout.owner(j)) for j, s in enumerate(shards)]
        return Stored(site, layout, plan.finish(columns), reading.dtype)

    with closing(site.run("solve_triangular", store)) as triangle:
        if not unit_diagonal and (zeros := np.flatnonzero(triangle.summary().diagonal == 0)).size:
            raise SingularMatrixError(zeros[0])
        return triangle.solve(b, [sweep], check_condition=False)


def _keep(backend: Backend, shard: Shard, index: int) -> Column:
    return shard.take(index, 0)


def _system(a: Any, b: Any, block: int | None) -> tuple[Array, Array, int | None]:
    a, b = as_operand(a, "a"), as_operand(b, "b")
    check_sides(a.shape, b)
    return a, b, check_matrix(a, block, square=True, stack=True)


def _over_stack(
    function: Callable[..., Any], a: Array, b: Array, *options: object, flops: float
) -> tuple[Array, list[Any]]:
    sides = b[:, None] if b.ndim == 1 else b
    (x,), reports = over_stack(
        function, [a, sides], *options, shapes=[sides.shape[-2:]], flops=flops
    )
    return x[..., 0] if b.ndim == 1 else x, [report for _, report in reports]
