"""The matrix product."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.checks import check_block, check_stacks
from multigpu.dense.chunk import Chunk
from multigpu.dense.combination import Term, combine
from multigpu.dense.measures import measure
from multigpu.dense.product import NotFinite, product
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.runtime.data.arrays import finished, to_numpy
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def matmul(a: Any, b: Any, *, block: int | None = None) -> Array:
    """``a @ b``, with NumPy's rules for vectors and stacks.

    Parameters
    ----------
    a : (k,) or (..., m, k)
    b : (k,) or (..., k, n)
    block
        The width of the block columns. Giving it spreads the result over all the workers.

    Raises
    ------
    ValueError
        If `a` or `b` holds NaN or infinity.
    numpy.linalg.LinAlgError
        If the product overflows.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.matmul([[1, 2], [3, 4]], [1, 1])
    array([3., 7.])
    """
    a, b = as_operand(a, "a"), as_operand(b, "b")
    shapes = f"their shapes are {a.shape} and {b.shape}"
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"a must have as many columns as b has rows, but {shapes}")
    check_stacks(a.shape, b.shape)
    on = Setting.of(a, b, block=check_block(block))

    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    if max(a.ndim, b.ndim) > 2:
        (c,), _ = over_stack(_matmul, [left, right], results=[Each((m, n))], flops=2 * m * n * k)
    else:
        c = on.run("matmul", lambda: _checked_product(on, left, right), 2 * m * n * k)
    if a.ndim == b.ndim == 1:
        return to_numpy(c)[0, 0]
    return finished(c[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)])


def _checked_product(on: Setting, a: Array, b: Array) -> Array:
    """NaN and infinity reach the result, so the operands are searched only if it has any."""
    try:
        return product(on, a, b, checked=True)
    except NotFinite:
        pass
    for name, x in (("a", a), ("b", b)):
        measure(on, combine(on, x.shape, Term(x)), name)
    raise _overflow("the product")


def _overflow(what: str) -> np.linalg.LinAlgError:
    return np.linalg.LinAlgError(f"{what} overflows; scale the operands, or use a wider dtype")


def _matmul(chunk: Chunk, a: Array, b: Array) -> tuple[list[Array], None]:
    xp = chunk.backend.xp
    with np.errstate(all="ignore"):
        c = xp.matmul(a, b)
    if c.size and (found := chunk.first(~xp.isfinite(c).reshape(-1, *c.shape[-2:]))):
        chunk.load("a", a)
        chunk.load("b", b)
        raise _overflow(f"product {found[0]}")
    return [c], None
