"""Reductions of stacks to tridiagonal and bidiagonal form."""

from __future__ import annotations

import cupy
import numpy as np
from nvmath.bindings import cublas, cusolverDn

from multigpu.backend import columnwise
from multigpu.backend.cuda.blas import LOWER, PREFIX
from multigpu.backend.cuda.reflections import reflections_for
from multigpu.backend.cuda.staging import read_integer
from multigpu.backend.protocol import Array

_SMALL = 128


def _call(handle: int, name: str, like: Array, *arguments: Array, asked: int | None = None) -> None:
    """A 32-bit routine, whose query for workspace takes its first `asked` arguments."""
    name = PREFIX[like.dtype.char] + name
    given = [x.data.ptr if isinstance(x, cupy.ndarray) else x for x in arguments]
    size = getattr(cusolverDn, f"{name}_buffer_size")(handle, *given[:asked])
    work, info = cupy.cuda.alloc(max(size, 1) * like.itemsize), cupy.zeros(1, np.int32)
    getattr(cusolverDn, name)(handle, *given, work.ptr, size, info.data.ptr)
    if status := read_integer(info.data.ptr, 4):
        raise RuntimeError(f"cuSOLVER refused argument {-status} of {name}")


def _diagonals(a: Array) -> Array:
    """d and e, of the same length: cuSOLVER may write a last entry of e."""
    return cupy.empty((2, len(a), a.shape[2]), np.finfo(a.dtype).dtype)


def tridiagonalize(handle: int, a: Array) -> tuple[Array, Array]:
    if columnwise.suits(a, _SMALL) or a.shape[2] == 1:
        return columnwise.tridiagonalize(reflections_for(a), a)
    n, (d, e), tau = a.shape[2], _diagonals(a), cupy.zeros(a.shape[2], a.dtype)
    reduce, form = ("hetrd", "ungtr") if a.dtype.kind == "c" else ("sytrd", "orgtr")
    for i, matrix in enumerate(a):
        _call(handle, reduce, a, LOWER, n, matrix, n, d[i], e[i], tau)
        _call(handle, form, a, LOWER, n, matrix, n, tau)
    return d, e[:, :-1].copy()


def bidiagonalize(handle: int, a: Array) -> tuple[Array, Array, Array]:
    if columnwise.suits(a, _SMALL) or a.shape[2] == 1:
        return columnwise.bidiagonalize(reflections_for(a), a)
    (count, m, n), (d, e) = a.shape, _diagonals(a)
    vh, (left, right) = (
        cupy.empty((count, n, n), a.dtype).swapaxes(1, 2),
        cupy.zeros((2, n), a.dtype),
    )
    form = "ungbr" if a.dtype.kind == "c" else "orgbr"
    for i, matrix in enumerate(a):
        _call(handle, "gebrd", a, m, n, matrix, m, d[i], e[i], left, right, asked=2)
        vh[i] = matrix[:n]
        _call(handle, form, a, cublas.SideMode.RIGHT, n, n, m, vh[i], n, right)
        _call(handle, form, a, cublas.SideMode.LEFT, m, n, n, matrix, m, left)
    return d, e[:, :-1].copy(), vh
