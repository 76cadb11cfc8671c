"""The singular value decomposition, in reduced form."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.checks import check_matrix
from multigpu.dense.chunk import Chunk
from multigpu.dense.combination import from_host
from multigpu.dense.polar import SPLIT_FLOPS
from multigpu.dense.polar_svd import by_polar
from multigpu.dense.qr import factor_qr
from multigpu.dense.setting import Setting
from multigpu.dense.spectrum import largest_on_one_device
from multigpu.dense.spreading import Each, over_stack
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.immediate import ProcessExecutor
from multigpu.runtime.execution.retry import one_operation

_WORKSPACE = 10
"""On one device, in matrices, beside the results: three copies, and cuSOLVER's five and two."""


@one_operation()
def svd(a: Any, *, block: int | None = None) -> tuple[Array, Array, Array]:
    """(u, s, vh) with ``a == (u * s) @ vh``, and s descending.

    With k = min(m, n), the shapes are (..., m, k), (..., k) and (..., k, n). A tall or wide matrix
    is first made square by QR. That is solved on one device if it fits, and else on all workers.

    Parameters
    ----------
    a : (..., m, n)
    block
        The width of the block columns. Giving it spreads the matrix over all the workers.

    Raises
    ------
    ValueError
        If `a` holds NaN or infinity.
    ConvergenceError

    Examples
    --------
    >>> import multigpu as mg
    >>> u, s, vh = mg.svd([[0, 2], [3, 0], [0, 0]])
    >>> s, u.shape
    (array([3., 2.]), (3, 2))
    """
    a = as_operand(a, "a")
    on = Setting.of(a, block=check_matrix(a, block, square=False, stack=True))
    return decompose(on, a, vectors=True)


@one_operation()
def svdvals(a: Any, *, block: int | None = None) -> Array:
    """The descending singular values of a matrix, or of each one of a stack. See `svd`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.svdvals([[0, 2], [3, 0]])
    array([3., 2.])
    """
    a = as_operand(a, "a")
    on = Setting.of(a, block=check_matrix(a, block, square=False, stack=True))
    return decompose(on, a, vectors=False)[1]


def decompose(on: Setting, a: Array, *, vectors: bool) -> tuple[Array, Array, Array]:
    """(u, s, vh), of which u and vh are None without `vectors`."""
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    if a.ndim == 2 and k:
        too_large = on.block or max(m, n) > largest_on_one_device(on, _WORKSPACE + 3)
        if m != n and (too_large or max(m, n) >= 2 * k):
            return on.run(
                "svd", lambda: _through_qr(on, a, vectors, decompose), 6 * m * n * k + 14 * k**3
            )
        if too_large:
            spread = on.over_all_workers(n)
            u, s, vh = on.run(
                "svd", lambda: by_polar(spread, a, vectors=vectors), 2 * SPLIT_FLOPS * n**3
            )
            return u, from_host(on, s.astype(np.finfo(on.dtype).dtype)), vh
    results = [Each((k,), real=True), Each((m, k)), Each((k, n))][: 3 if vectors else 1]
    s, *pair = over_stack(
        _svd, [a], vectors, results=results, flops=(14 if vectors else 4) * max(m, n) * k**2,
        workspace=_WORKSPACE * m * n, executor=on.executor,
    )[0]  # fmt: skip
    return (pair[0], s, pair[1]) if vectors else (None, s, None)


def _through_qr(
    on: Setting, a: Array, vectors: bool, of_square: Callable[..., Any]
) -> tuple[Array, Array, Array]:
    wide = a.shape[0] < a.shape[1]
    with closing(factor_qr(on, a.T, "the transpose of a") if wide else factor_qr(on, a)) as factor:
        u, s, vh = of_square(on, factor.r(), vectors=vectors)
        if not vectors:
            return u, s, vh
        u = factor.times(u, "u", adjoint=False)
    return (finished(vh.T), s, finished(u.T)) if wide else (u, s, vh)


def _svd(chunk: Chunk, vectors: bool, a: Array) -> tuple[list[Array], None]:
    backend, a = chunk.backend, chunk.load("a", a)
    (count, m, n), k, real = a.shape, min(a.shape[1:]), np.finfo(a.dtype).dtype
    if not a.size:
        u, s, vh = chunk.empty(m, k), backend.xp.empty((count, k), real), chunk.empty(k, n)
    else:
        scales = chunk.normalize(a)
        a = chunk.copied(a.swapaxes(1, 2)) if m < n else a
        u, s, vh, declined = backend.svd_stack(a, vectors=vectors)
        for i in declined:  # large, and close to singular
            on = Setting(ProcessExecutor(backend), a.dtype)
            own = (
                by_polar(on, a[i], vectors=vectors)
                if m == n
                else _through_qr(on, a[i], vectors, by_polar)
            )
            s[i] = backend.asarray(own[1].astype(real))
            if vectors:
                u[i], vh[i] = own[0], own[2]
        s = s * scales[:, None]
        if vectors and m < n:
            u, vh = vh.swapaxes(1, 2), u.swapaxes(1, 2)
    return [chunk.shaped(x) for x in (s, u, vh)[: 3 if vectors else 1]], None
