"""The matrix exponential of a stack."""

from __future__ import annotations

from typing import Any

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.runtime.lazy import map_batch
from multigpu.runtime.operands import as_operand, common_dtype

_NOMINAL_PRODUCTS = 8
"""For telemetry. The true number depends on each matrix's norm."""


def expm(a: Any) -> Array:
    """The exponential of a matrix, or of each matrix of a stack.

    Lazy on a Dask array. A matrix that holds NaN or infinity gives NaN, and affects no other.

    Parameters
    ----------
    a : (..., n, n)

    Returns
    -------
    (..., n, n)

    References
    ----------
    Al-Mohy and Higham, "A new scaling and squaring algorithm for the matrix exponential",
    SIAM J. Matrix Anal. Appl. 31, 2009, for the choice of scaling.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.expm([[[0, 1], [0, 0]], [[0, 2], [0, 0]]])[1]
    array([[1., 2.],
           [0., 1.]])
    """
    a = as_operand(a, "a")
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ValueError(f"a must have shape (..., n, n), not {a.shape}")
    dtype = common_dtype(a)
    return map_batch(
        "expm",
        _expm,
        [a],
        dtype,
        shape=a.shape,
        dtype=dtype,
        whole_axes=(a.ndim - 2, a.ndim - 1),
        flops_per_entry=_NOMINAL_PRODUCTS * a.shape[-1] * (8 if dtype.kind == "c" else 2),
    )


def _expm(backend: Backend, origin: tuple[int, ...], dtype: DType, a: Array) -> Array:
    if not a.size:
        return backend.xp.empty(a.shape, dtype)
    stack = backend.xp.ascontiguousarray(backend.asarray(a), dtype)
    return backend.expm(stack.reshape(-1, *a.shape[-2:])).reshape(a.shape)
