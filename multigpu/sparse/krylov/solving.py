"""Sparse linear systems by Krylov methods, judged by the true residual."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from multigpu.backend.exponents import shift_in_place, shifted
from multigpu.backend.protocol import Array, DType
from multigpu.errors import ConvergenceError
from multigpu.runtime.data.operands import check_choice, common_dtype, positive_integer, tolerance
from multigpu.runtime.execution.plan import Plan
from multigpu.sparse.krylov import looping
from multigpu.sparse.krylov.bicgstab import Bicgstab
from multigpu.sparse.krylov.cg import Cg
from multigpu.sparse.krylov.gmres import Gmres
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import Space
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.block import Block, check_finite
from multigpu.sparse.matrix.placing import executor_for, one_block_each, placed
from multigpu.sparse.matrix.shapes import sides
from multigpu.sparse.preconditioners.incomplete import Factors
from multigpu.sparse.preconditioners.preconditioner import Preconditioner, source_of

_METHODS: dict[str, Any] = {"cg": Cg, "gmres": Gmres, "bicgstab": Bicgstab}
_FUTILE_RUNS, _PROGRESS = 5, 1 - 1e-6
"""A solve gives up after this many runs in a row end above `_PROGRESS` times the best residual."""


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """`residuals` holds ``norm(b - A @ x) / norm(b)`` before the first iteration and after each.

    The first and the last are computed from x. Those between are the method's own estimates.
    """

    x: Array
    iterations: int
    residuals: Array

    def __repr__(self) -> str:
        return (
            f"<multigpu.sparse.Solution: shape {self.x.shape}; iterations {self.iterations}; "
            f"residual {self.residuals[-1]:.2e}>"
        )


class _Options(NamedTuple):
    method: str
    rtol: float
    maxiter: int
    restart: int


class _Note(NamedTuple):
    residuals: list[float]
    out_of_range: bool = False
    """Whether the dtype's range, and not the iteration, keeps x from its accuracy."""


def solve(
    A: Any,
    b: Any,
    *,
    method: Literal["cg", "gmres", "bicgstab"] = "cg",
    preconditioner: Preconditioner | None = None,
    x0: Any = None,
    rtol: float = 1e-8,
    maxiter: int | None = None,
    restart: int = 30,
) -> Solution:
    """Solve A x = b until ``norm(b - A @ x) <= rtol * norm(b)``, as computed afresh from x.

    Parameters
    ----------
    A : sparse (n, n)
        For "cg", Hermitian and positive definite, with both triangles stored.
    b : (n,) or (n, 1)
    preconditioner
        From `ic0`, `ilu0` or `jacobi`. It is made again if its row blocks differ from A's.
    x0
        The first guess. By default zero.
    maxiter
        By default 10 n, and at least 100. Each step within GMRES's cycles counts.
    restart
        The steps in a cycle of GMRES, each of which keeps a vector.

    Raises
    ------
    ConvergenceError
        If the residual is still too large. Its `result` is the `Solution` so far.

    Examples
    --------
    >>> import multigpu as mg, scipy.sparse
    >>> s = mg.sparse.solve(scipy.sparse.csr_array([[4, 1], [1, 3]]), [6, 7])
    >>> s.x, s.iterations
    (array([1., 2.]), 2)
    """
    check_choice("method", method, tuple(_METHODS))
    matrix = square(A, "A")
    n, b = matrix.shape[0], sides(matrix.shape, b, "b")
    vectors = [b] if x0 is None else [b, sides(matrix.shape, x0, "x0")]
    if any(v.shape[1:] not in ((), (1,)) for v in vectors):
        shapes = " and ".join(str(v.shape) for v in vectors)
        raise ValueError(f"solve takes one vector at a time, of shape ({n},), not {shapes}")
    rtol = tolerance("rtol", rtol)
    limit = max(10 * n, 100) if maxiter is None else positive_integer("maxiter", maxiter)
    options = _Options(method, rtol, limit, min(positive_integer("restart", restart), n, limit))
    operands = [matrix, *vectors, *source_of(preconditioner, matrix.shape)]
    executor, dtype = executor_for(*operands), common_dtype(*operands)

    def build(plan: Plan) -> tuple[Array, _Note]:
        a = one_block_each(plan, placed(plan, executor, matrix))
        nothing, homes = [None] * len(a.blocks), a.homes(plan)
        factors = (
            preconditioner._for(plan, executor, a.edges, homes)[1] if preconditioner else nothing
        )
        count = options.restart + 6 if method == "gmres" else 8
        a.reserve(plan, count * dtype.itemsize)
        rows = [*(moving.deal(plan, v, a.edges, homes) for v in vectors), nothing][:2]
        return looping.run(plan, executor, a, _solve, [*rows, factors], options, b.shape, dtype)

    x, (residuals, out_of_range) = executor.run(method, build)
    solution = Solution(x, len(residuals) - 1, np.array(residuals))
    if not residuals[-1] <= rtol:
        raise ConvergenceError(_why(solution, options, dtype, out_of_range), solution)
    return solution


def _why(solution: Solution, options: _Options, dtype: DType, out_of_range: bool) -> str:
    last, eps = solution.residuals[-1], np.finfo(dtype).eps
    ran_out = solution.iterations == options.maxiter
    kind = "Hermitian and positive definite, as cg needs" if options.method == "cg" else "regular"
    remedy = f"check that A is {kind}, or try another preconditioner or method"
    if out_of_range:
        remedy = f"the solution overflows or underflows {dtype}, so scale b or use a wider dtype"
    elif last < 1e4 * eps and (options.rtol < eps or not ran_out):
        wider = ", or use double precision" * (dtype.char in "fF")
        remedy = f"{dtype} allows no less here, so raise rtol{wider}"
    elif ran_out:
        remedy = f"raise maxiter, {remedy}"
    return (
        f"{options.method} stopped after {solution.iterations} iterations at a relative residual "
        f"of {last:.2e}, above rtol={options.rtol:g}; {remedy}"
    )


def _solve(
    space: Space,
    block: Block,
    rows: moving.Rows,
    guess: moving.Rows | None,
    factors: Factors | None,
    options: _Options,
) -> tuple[Array, _Note]:
    b, x, r, space.factors = space.vector(), space.vector(), space.vector(), factors
    for name, given, v in (("b", rows, b), ("x0", guess, x)):
        if given:
            v[:] = moving.side_by_side(space.backend, given, space.dtype).reshape(len(v))
            check_finite(name, v, block.rows.start)
    if not len(b) or not space.largest(b)[0]:
        return space.vector(), _Note([0.0])
    # No square may overflow or underflow.
    xp, shift = space.backend.xp, int(space.normalize(b)) - space.normalize_matrix()
    shift_in_place(xp, x, shift)

    norm = math.sqrt(abs(space.dot(b, b).over[0].item()))
    true_norm = partial(space.residual, x, b, out=r)
    history = History(space, norm, options.rtol, options.maxiter)
    history.extend([best := true_norm()])
    method, futile = _METHODS[options.method](space, options.restart), 0
    # A run ends at a restart, at a breakdown, or when its own estimate says that it is done.
    while (
        options.rtol < history.residuals[-1] < math.inf and history.left and futile < _FUTILE_RUNS
    ):
        before = history.iterations
        method.improve(x, r, history)
        del history.residuals[max(before + 1, history.iterations) :]
        history.extend([reached := true_norm()])
        best, futile = min(best, reached), 0 if reached < _PROGRESS * best else futile + 1

    solution, converged = shifted(xp, x, -shift), history.residuals[-1] <= options.rtol
    if space.largest((stored := shifted(xp, solution, shift)) - x)[0] > 0:  # It is out of range.
        x[:] = stored
        del history.residuals[-1]
        history.extend([true_norm()])
    history.extend([], last=True)
    return solution, _Note(
        history.residuals, converged and not history.residuals[-1] <= options.rtol
    )
