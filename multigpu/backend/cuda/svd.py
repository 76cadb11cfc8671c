"""Singular value decompositions, each by the fastest of cuSOLVER's routines that is accurate."""

from __future__ import annotations

from functools import cache

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

from multigpu.backend.cuda import blas, eigh, lapack
from multigpu.backend.cuda.ordering import put_in_order
from multigpu.backend.protocol import Array, Svd
from multigpu.errors import not_converged

_JACOBI_UP_TO = 32
"""The batched routine's limit, on either side."""
_JACOBI_AT_ONCE = 2**15
_POLAR_FROM = 128
_DECLINED_FROM = 768
"""From this order, QR iteration is slower than what the caller can do instead."""


def svd(handle: int, a: Array, vectors: bool) -> Svd:
    count, m, n = a.shape
    s = cupy.empty((count, n), np.finfo(a.dtype).dtype)
    u, vh = (cupy.empty((count, n, rows), a.dtype).swapaxes(1, 2) for rows in (m, n))
    left = list(range(count))
    if m <= _JACOBI_UP_TO and count > 1:
        left = _jacobi(handle, a, u, s, vh)
    elif _POLAR_FROM * (1 if vectors else 2) <= n <= eigh.largest_order():
        left = [i for i in left if not _polar(handle, a[i], u[i], s[i], vh[i])]
    if n < _DECLINED_FROM:
        while left:
            i = left.pop()
            _qr_iteration(handle, a[i], u[i], s[i], vh[i], vectors)
    put_in_order(s, [u, vh.swapaxes(1, 2)] if vectors else [], descending=True)
    return Svd(u, s, vh, left) if vectors else Svd(None, s, None, left)


def _problem(a: Array, u: Array, s: Array, v: Array) -> tuple[int, ...]:
    (m, n), kind, real = a.shape, lapack.DATA_TYPE[a.dtype.char], lapack.DATA_TYPE[s.dtype.char]
    results = real, s.data.ptr, kind, u.data.ptr, m, kind, v.data.ptr, n
    return m, n, kind, a.data.ptr, m, *results, kind


def _qr_iteration(handle: int, a: Array, u: Array, s: Array, vh: Array, vectors: bool) -> None:
    job, spoiled = ord("S" if vectors else "N"), a.copy(order="F")
    if lapack.run("xgesvd", handle, job, job, *_problem(spoiled, u, s, vh)) is not None:
        raise not_converged("cuSOLVER's SVD")


def _polar(handle: int, a: Array, u: Array, s: Array, vh: Array) -> bool:
    """Whether it succeeded. This routine perturbs a matrix that is close to singular, by as much
    as its own size in single precision, and reports that rather than failing."""
    spoiled, v, info = a.copy(order="F"), cupy.empty(vh.shape, a.dtype, "F"), cupy.zeros(1, "i4")
    given = handle, lapack.default_parameters(), 1, 1, *_problem(spoiled, u, s, v)
    on_device, on_host = cusolverDn.xgesvdp_buffer_size(*given)
    work, host = cupy.cuda.alloc(on_device), np.empty(on_host, np.uint8)
    buffers = work.ptr, on_device, host.ctypes.data, on_host
    perturbation = cusolverDn.xgesvdp(*given, *buffers, info.data.ptr)
    if info.item() or perturbation != 0:
        return False
    vh[...] = v.conj().T
    return bool(_is_accurate(a[None], u[None], s[None], vh[None])[0])


@cache
def _jacobi_settings() -> int:
    return cusolverDn.create_gesvdj_info()


def _jacobi(handle: int, a: Array, u: Array, s: Array, vh: Array) -> list[int]:
    """Returns the matrices for which it failed."""
    (count, m, n), name = a.shape, f"{blas.PREFIX[a.dtype.char]}gesvdj_batched"
    info = cupy.zeros(count, np.int32)
    for start in range(0, count, _JACOBI_AT_ONCE):
        these = slice(start, start + _JACOBI_AT_ONCE)
        spoiled = a[these].swapaxes(1, 2).copy()
        ut, vt = (cupy.empty((len(spoiled), side, side), a.dtype) for side in (m, n))
        problem = m, n, spoiled.data.ptr, m, s[these].data.ptr, ut.data.ptr, m, vt.data.ptr, n
        settings = _jacobi_settings(), len(spoiled)
        size = getattr(cusolverDn, f"{name}_buffer_size")(handle, 1, *problem, *settings)
        work = cupy.cuda.alloc(size * a.itemsize)
        getattr(cusolverDn, name)(
            handle, 1, *problem, work.ptr, size, info[these].data.ptr, *settings
        )
        u[these], vh[these] = ut[:, :n].swapaxes(1, 2), vt.conj()
    return np.flatnonzero((info.get() != 0) | ~_is_accurate(a, u, s, vh)).tolist()


def _is_accurate(a: Array, u: Array, s: Array, vh: Array) -> Array:
    """On the host, whether each residual and loss of orthogonality is small on probes."""
    _, m, n = a.shape
    x = np.linalg.qr(np.random.default_rng(0).standard_normal((n, min(n, 8))))[0]
    x = cupy.asarray(x.astype(a.dtype))
    rotated, limit = vh @ x, 8 * max(m, 2) * np.finfo(a.dtype).eps
    errors = [(a @ x - u @ (s[:, :, None] * rotated)) / cupy.maximum(s[:, :1, None], 1e-30)]
    for q, y in ((u, u @ x), (vh, rotated)):
        errors.append((q.swapaxes(1, 2) @ y.conj()).conj() - x)
    return (abs(cupy.concatenate(errors, axis=1)) ** 2).sum(axis=1).max(axis=1).get() <= limit**2
