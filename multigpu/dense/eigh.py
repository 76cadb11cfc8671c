"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense import polar, spectrum
from multigpu.dense.checks import check_matrix
from multigpu.dense.combination import from_host
from multigpu.dense.measures import in_range, read
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Each, over_stack
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.execution.retry import one_operation


@one_operation()
def eigh(a: Any, *, block: int | None = None) -> tuple[Array, Array]:
    """(w, v) with ``a @ v == v * w``: ascending eigenvalues, and orthonormal eigenvectors.

    A matrix that fits a device is solved there. A larger one is divided over the workers.

    Parameters
    ----------
    a : (..., n, n)
        Hermitian. Only its lower triangle is read.
    block
        The width of the block columns. Giving it divides the matrix, however small it is.

    Raises
    ------
    ValueError
        If the lower triangle holds NaN or infinity.
    ConvergenceError

    References
    ----------
    Nakatsukasa and Higham, "Stable and efficient spectral divide and conquer algorithms for the
    symmetric eigenvalue decomposition and the SVD", SIAM J. Sci. Comput. 35, 2013.

    Examples
    --------
    >>> import multigpu as mg
    >>> w, v = mg.eigh([[2, 1], [1, 2]])
    >>> w, abs(v[:, 0]).round(4)
    (array([1., 3.]), array([0.7071, 0.7071]))
    """
    a = as_operand(a, "a")
    on = Setting.of(a, block=check_matrix(a, block, square=True, stack=True))
    w, v = diagonalize(on, a, vectors=True)
    return w, v


@one_operation()
def eigvalsh(a: Any, *, block: int | None = None) -> Array:
    """The ascending eigenvalues of a Hermitian matrix, or of each one of a stack. See `eigh`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.eigvalsh([[2, 1], [1, 2]])
    array([1., 3.])
    """
    a = as_operand(a, "a")
    on = Setting.of(a, block=check_matrix(a, block, square=True, stack=True))
    return diagonalize(on, a, vectors=False)[0]


def diagonalize(on: Setting, a: Array, *, vectors: bool) -> list[Array]:
    n = a.shape[-1]
    divisible, matrices = a.ndim == 2 and n > 1, spectrum.WORKSPACE + 1
    if not (divisible and (on.block or n > spectrum.largest_on_one_device(on, matrices))):
        return over_stack(
            spectrum.eigh, [a], vectors,
            results=[Each((n,), real=True), Each((n, n))][: 1 + vectors],
            flops=spectrum.flops(n, vectors), workspace=(spectrum.WORKSPACE - 1) * n * n,
            executor=on.executor,
        )[0]  # fmt: skip
    on = on.over_all_workers(n)

    def steps() -> list[Array]:
        copy, scale, sizes = in_range(on, read(on, a, "C"))
        w, v = spectrum.divide_and_conquer(on, copy, sizes.frobenius, vectors=vectors)
        return [from_host(on, (w / scale).astype(np.finfo(on.dtype).dtype)), v][: 1 + vectors]

    return on.run("eigh", steps, polar.SPLIT_FLOPS * n**3)
