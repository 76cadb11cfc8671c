"""A few eigenpairs and singular triplets of dense float64 matrices, on CuPy arrays.

An error is the largest residual of a pair, relative to the matrix's 2-norm.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import dask
import dask.array as da
import numpy as np
from cupyx.scipy.sparse.linalg import svds
from nvmath.bindings import cusolver, cusolverDn

import multigpu as mg
from benchmarks.harness import free_gpu_memory, measure, row, row_beside_fastest
from benchmarks.matrices import Matrix
from multigpu.backend.cuda.blas import LOWER
from multigpu.backend.cuda.lapack import DATA_TYPE, default_parameters


def largest_column(x: Any) -> float:
    return float(cupy.linalg.norm(x, axis=0).max())


def _syevdx(handle: int, k: int, a: Any) -> tuple[Any, Any]:
    """The lowest k pairs. It overwrites a copy."""
    n, kind, spoiled = len(a), DATA_TYPE["d"], a.copy()
    w, info, unused, found = cupy.empty(n), cupy.zeros(1, "i4"), np.zeros(1), np.zeros(1, np.int64)
    matrix = 1, cusolver.EigRange.I, LOWER, n, kind, spoiled.data.ptr, n
    given = handle, default_parameters(), *matrix, unused.ctypes.data, unused.ctypes.data, 1, k
    values = kind, w.data.ptr, kind
    on_device, on_host = cusolverDn.xsyevdx_buffer_size(*given, found.ctypes.data, *values)
    work, host = cupy.cuda.alloc(on_device), np.empty(on_host, np.uint8)
    buffers = work.ptr, on_device, host.ctypes.data, on_host, info.data.ptr
    if cusolverDn.xsyevdx(*given, *values, *buffers) != k or info.any():
        raise RuntimeError("syevdx failed, so the times would not compare")
    return w[:k], spoiled[:k].T.copy()


def _error_of_pairs(a: Any, pairs: tuple[Any, Any]) -> float:
    """The spectrum is nearly symmetric, so the lowest eigenvalue stands for the norm."""
    w, v = pairs
    return largest_column(a @ v - v * w) / abs(float(w[0]))


def eigenpairs(n: int = 32768) -> Iterator[dict]:
    a, handle = Matrix(n, n, symmetric=True).whole(), cusolverDn.create()
    error = partial(_error_of_pairs, a)
    _syevdx(handle, 256, a[:1024, :1024])
    theirs = measure(partial(_syevdx, handle, 256, a), error, repeats=1, warmed=True)
    cusolverDn.destroy(handle)
    free_gpu_memory()
    for k in (256, 10, 2048):
        lowest = partial(mg.eigh, a, subset_by_index=(0, k - 1))
        ours = measure(lowest, error, repeats=3, budget=5, warmed=k > 256)
        peer = ("cuSOLVER syevdx", theirs) if k == 256 else (None, None)
        yield row(f"the lowest {k} pairs of a random matrix, n={n}", ours, *peer)


def falling(m: int, n: int) -> Any:
    """Its singular values are 1/i. Its strips are one square matrix, with random signs by row."""
    u, v = (mg.qr(Matrix(n, n, symmetric=each).whole())[0] for each in (False, True))
    square, a = u / cupy.arange(1, n + 1) @ v.T, cupy.empty((m, n))
    signs = cupy.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (m, 1)) * (n / m) ** 0.5)
    for start in range(0, m, n):
        cupy.multiply(square, signs[start : start + n], out=a[start : start + n])
    return a


def _error_of_triplets(a: Any, triplets: tuple[Any, Any, Any]) -> float:
    u, s, vh = triplets
    if not np.allclose(np.sort(s.get())[::-1] * np.arange(1, len(s) + 1), 1, rtol=1e-9):
        raise RuntimeError("these are not the largest singular values")
    return max(largest_column(a @ vh.T - u * s), largest_column(a.T @ u - vh.T * s))


def _compressed(a: Any, k: int, extra: int, passes: int) -> tuple[Any, Any, Any]:
    def strip(block_info: dict) -> Any:
        return a[slice(*block_info[None]["array-location"][0])]

    chunks = (len(a) // 4,) * 4, a.shape[1:]
    lazy = da.map_blocks(strip, chunks=chunks, meta=cupy.empty((0, 0)), name="strips")
    state = da.random.RandomState(0, RandomState=cupy.random.RandomState)
    factors = da.linalg.svd_compressed(lazy, k, "QR", passes, extra, state, coerce_signs=False)
    return dask.compute(*factors, scheduler="synchronous")


def triplets(m: int = 262144, n: int = 16384, k: int = 32) -> Iterator[dict]:
    """Dask's passes are the fewest with which it reaches about the same residual."""
    a = falling(m, n)
    free_gpu_memory()
    timed = partial(measure, error=partial(_error_of_triplets, a), repeats=3, budget=3)
    peers = {"CuPy's svds": timed(partial(svds, a, k))}
    for extra, passes in ((32, 19), (96, 10)):
        name = f"Dask's svd_compressed, {extra} extra vectors and {passes} passes"
        peers[name] = timed(partial(_compressed, a, k, extra, passes))
    print({name: (timing.median, timing.error) for name, timing in peers.items()})
    work = f"the top {k} triplets of {m:,} × {n:,}, singular values 1/i"
    yield row_beside_fastest(work, timed(partial(mg.svd, a, k=k)), peers)
