"""Tridiagonal systems along one axis of an array."""

from __future__ import annotations

import operator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from multigpu.backend.protocol import Array, Backend, DType, Tridiagonal
from multigpu.errors import SingularMatrixError
from multigpu.runtime.lazy import map_batch
from multigpu.runtime.operands import as_operand, check_choice, common_dtype, is_python_scalar


class _Options(NamedTuple):
    dtype: DType
    axis: int
    periodic: bool
    raises: bool


def solve_tridiagonal(
    dl: Any,
    d: Any,
    du: Any,
    b: Any,
    *,
    axis: int = -1,
    periodic: bool = False,
    on_singular: Literal["raise", "nan"] = "raise",
) -> Array:
    """Solve ``dl[i] x[i-1] + d[i] x[i] + du[i] x[i+1] = b[i]`` along `axis`, for a whole batch.

    The matrices need not be diagonally dominant. Lazy on Dask arrays. A system that holds NaN
    or infinity gives NaN, and affects no other.

    Parameters
    ----------
    dl, d, du
        The diagonals, which broadcast against `b`. A scalar is a constant diagonal, and a 1-D
        array runs along `axis`. ``dl[0]`` and ``du[n-1]`` are ignored; unless `periodic`, `dl`
        and `du` may come without them, with length n - 1.
    b
        The right-hand sides.
    axis
        The axis of `b` along which each system lies.
    periodic
        Whether ``dl[0]`` multiplies ``x[n-1]``, and ``du[n-1]`` multiplies ``x[0]``.
    on_singular
        Whether a singular system raises, or gives NaN.

    Raises
    ------
    SingularMatrixError
        If a pivot is zero, or no more than rounding error. Its `batch_index` leaves out `axis`.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.solve_tridiagonal(1, 4, 1, [[6, 12, 14], [5, 6, 5]])
    array([[1., 2., 3.],
           [1., 1., 1.]])
    """
    check_choice("on_singular", on_singular, ("raise", "nan"))
    given = {"dl": dl, "d": d, "du": du, "b": b}
    given = {k: x if is_python_scalar(x) else as_operand(x, k) for k, x in given.items()}
    dtype = common_dtype(*given.values())
    arrays = {k: np.asarray(x, dtype) if is_python_scalar(x) else x for k, x in given.items()}
    if not arrays["b"].ndim:
        raise ValueError("b must have at least one axis, not shape ()")

    ndim = max(x.ndim for x in arrays.values())
    axis = normalize_axis_index(operator.index(axis), arrays["b"].ndim) + ndim - arrays["b"].ndim
    operands, shape = _align(arrays, ndim, axis, bool(periodic))
    return map_batch(
        "solve_tridiagonal",
        _solve,
        operands,
        _Options(dtype, axis, bool(periodic), on_singular == "raise"),
        shape=shape,
        dtype=dtype,
        whole_axes=(axis,),
        flops_per_entry=32 if dtype.kind == "c" else 8,
    )


def _align(
    arrays: dict[str, Array], ndim: int, axis: int, periodic: bool
) -> tuple[list[Array], tuple[int, ...]]:
    """The operands with `ndim` axes each, and the shape of the solution."""
    b = arrays["b"]
    shape = [1] * (ndim - b.ndim) + list(b.shape)
    n, aligned = shape[axis], []
    for name, x in arrays.items():
        before = axis if x.ndim == 1 else ndim - x.ndim
        if x.ndim < ndim:
            x = x[(None,) * before + (...,) + (None,) * (ndim - x.ndim - before)]
        lengths = {1, n} if periodic or name == "d" else {1, n, n - 1}
        for i, size in enumerate(x.shape):
            if size not in (lengths if i == axis else (1, shape[i])):
                if i == axis or shape[i] != 1:
                    shapes = ", ".join(f"{k} {v.shape}" for k, v in arrays.items())
                    raise ValueError(
                        f"{name} does not fit systems of {n} rows along axis {axis}: "
                        f"the shapes are {shapes}"
                    )
                shape[i] = size
        aligned.append(x)
    return aligned, tuple(shape)


def _solve(backend: Backend, origin: tuple[int, ...], options: _Options, *operands: Array) -> Array:
    xp, (dtype, axis, periodic, raises) = backend.xp, options
    # With the solve axis last, as views. Leading axis 0 gives a lone system a batch to be in.
    order = [*range(axis), *range(axis + 1, len(origin)), axis]
    views = [_on_device(backend, x, dtype).transpose(order)[None] for x in operands]
    batch, n = np.broadcast_shapes(*(x.shape[:-1] for x in views)), views[-1].shape[-1]

    shape = (*batch[1 : axis + 1], n, *batch[axis + 1 :])
    b = operands[-1]
    x = xp.empty(shape, dtype, "F" if b.shape == shape and b.flags.f_contiguous else "C")
    if not x.size:
        return x
    dl, d, du, b = (
        xp.broadcast_to(v, (*batch, n if v.shape[-1] == 1 else v.shape[-1])) for v in views
    )
    systems = Tridiagonal(dl, d, du, b, periodic)
    breakdown = backend.solve_tridiagonal(systems, out=x.transpose(order)[None])
    if breakdown and raises:
        within = np.unravel_index(breakdown.system, batch)[1:]
        where = tuple(origin[i] + int(j) for i, j in zip(order, within, strict=False))
        raise SingularMatrixError(breakdown.pivot, where)
    return x


def _on_device(backend: Backend, x: Array, dtype: DType) -> Array:
    """`x` in `dtype`, without expanding any axis along which it only repeats."""
    if x.size and 0 in x.strides:
        compact = x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.strides)]
        return backend.xp.broadcast_to(backend.asarray(compact).astype(dtype, copy=False), x.shape)
    return backend.asarray(x).astype(dtype, copy=False)
