"""The inverse and the determinant, by LU."""

from __future__ import annotations

from typing import Any

from multigpu.backend.protocol import Array
from multigpu.batched import stacks
from multigpu.batched.spreading import Each, over_stack
from multigpu.dense.checks import check_matrix
from multigpu.dense.factorizations.lu import LU
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation(8 / 3)
def inv(a: Any, *, block: int | None = None) -> Array:
    """The inverse of a matrix, or of each matrix of a stack. To solve systems, prefer `solve`.

    Parameters
    ----------
    a : (..., n, n)
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    SingularMatrixError
        With the first zero pivot.

    Warns
    -----
    IllConditionedWarning
        If `a` is singular to working precision.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.inv([[1, 2], [0, 4]])
    array([[ 1.  , -0.5 ],
           [ 0.  ,  0.25]])
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=True, stack=True)
    if a.ndim > 2:
        n = a.shape[-1]
        (x,), reports = over_stack(stacks.inv, [a], results=[Each((n, n))], flops=8 / 3 * n**3)
        stacks.warn_of_worst(reports, x.dtype)
        return x
    with LU(a, block=block) as factor:
        return factor.inv()


@one_operation()
def slogdet(a: Any, *, block: int | None = None) -> tuple[Any, Any]:
    """The determinant's sign and the logarithm of its modulus: (0, -inf) if `a` is singular.

    For one matrix these are scalars on the host, and for a stack (..., n, n) arrays of its kind.

    Examples
    --------
    >>> import multigpu as mg
    >>> sign, log = mg.slogdet([[0, 1], [1, 0]])
    >>> print(sign, log)
    -1.0 0.0
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=True, stack=True)
    if a.ndim > 2:
        results, flops = [Each(()), Each((), real=True)], 2 / 3 * a.shape[-1] ** 3
        sign, log = over_stack(stacks.slogdet, [a], results=results, flops=flops)[0]
        return sign, log
    with LU(a, block=block) as factor:
        return factor.slogdet()


@one_operation()
def det(a: Any, *, block: int | None = None) -> Any:
    """The determinant: for one matrix a scalar on the host, and for a stack an array of its kind.

    Raises
    ------
    numpy.linalg.LinAlgError
        If it overflows, as that of a large matrix readily does. `slogdet` never overflows.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.det([[[1, 2], [4, 4]], [[0, 1], [1, 0]]])
    array([-4., -1.])
    """
    a = as_operand(a, "a")
    check_matrix(a, block, square=True, stack=True)
    if a.ndim > 2:
        return over_stack(stacks.det, [a], results=[Each(())], flops=2 / 3 * a.shape[-1] ** 3)[0][0]
    with LU(a, block=block) as factor:
        return factor.det()
