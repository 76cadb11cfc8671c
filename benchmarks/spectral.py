"""LDL, eigh and the SVD in float64, through Dask, beside cuSOLVER in this process."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cusolverDn

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row, settle, workers_on_one_gpu
from benchmarks.matrices import Matrix, distance, loss_of_orthogonality, right_hand_side
from multigpu.backend.cuda.lapack import DATA_TYPE, default_parameters

SYMMETRIC, GENERAL = Matrix(16384, 16384, symmetric=True), Matrix(8192, 8192)
B = right_hand_side(SYMMETRIC.rows)


def _error_of_eigh(pair: Any) -> float:
    w, v = pair
    scaled, rotated = (mg.to_numpy(mg.matmul(v, x)) for x in (mg.to_numpy(w) * B, B))
    return max(distance(scaled, SYMMETRIC.times(rotated)), loss_of_orthogonality(v))


def _error_of_svd(factors: Any) -> float:
    return max(GENERAL.residual(*factors), *map(loss_of_orthogonality, factors[::2]))


def _sytrf(a: Any) -> Timing:
    import torch

    def error(f: Any) -> float:
        x = torch.linalg.ldl_solve(*f, torch.as_tensor(B).cuda()[:, None])
        return SYMMETRIC.backward_error(x)

    return measure(lambda: torch.linalg.ldl_factor(torch.from_dlpack(a)), error, repeats=3)


def _gesvdp(handle: int, a: Any) -> tuple[Any, Any, Any]:
    """The routine that `mg.svd` calls on one GPU, without our checks. It overwrites a copy."""
    n, kind = len(a), DATA_TYPE["d"]
    spoiled, s, info = a.copy(order="F"), cupy.empty(n), cupy.zeros(1, "i4")
    u, v = cupy.empty((n, n), order="F"), cupy.empty((n, n), order="F")
    results = kind, s.data.ptr, kind, u.data.ptr, n, kind, v.data.ptr, n
    given = handle, default_parameters(), 1, 1, n, n, kind, spoiled.data.ptr, n, *results, kind
    on_device, on_host = cusolverDn.xgesvdp_buffer_size(*given)
    work, host = cupy.cuda.alloc(on_device), np.empty(on_host, np.uint8)
    cusolverDn.xgesvdp(*given, work.ptr, on_device, host.ctypes.data, on_host, info.data.ptr)
    if info.any():
        raise RuntimeError("gesvdp failed, so the times would not compare")
    return u, s, v.T


def _slow(function: Any, a: Any, error: Any, repeats: int) -> Timing:
    function(a[:1024, :1024])
    return measure(lambda: function(a), error, repeats=repeats, before=settle, warmed=True)


def through_dask() -> Iterator[dict]:
    sytrf = "cuSOLVER sytrf", _sytrf(SYMMETRIC.whole())
    eigh = "cupy.linalg.eigh", _slow(cupy.linalg.eigh, SYMMETRIC.whole(), _error_of_eigh, 3)
    svd = "cupy.linalg.svd", _slow(cupy.linalg.svd, GENERAL.whole(), _error_of_svd, 1)
    handle = cusolverDn.create()
    gesvdp = "cuSOLVER gesvdp", _slow(partial(_gesvdp, handle), GENERAL.whole(), _error_of_svd, 3)
    cusolverDn.destroy(handle)
    free_gpu_memory()

    with workers_on_one_gpu(1):
        a, general = SYMMETRIC.on_workers(), GENERAL.on_workers()
        timing = measure(
            lambda: mg.LDL(a).solve(B), SYMMETRIC.backward_error, repeats=3, before=settle
        )
        yield row("LDL, its checks and one solve, n=16384, 1 worker", timing, *sytrf)
        yield row("eigh, n=16384, 1 worker", _slow(mg.eigh, a, _error_of_eigh, 3), *eigh)
        timing = _slow(mg.svd, general, _error_of_svd, 3)
        for peer in (gesvdp, svd):
            yield row("svd, n=8192, 1 worker", timing, *peer)

    with workers_on_one_gpu(2):
        timing = _slow(
            lambda x: mg.eigh(x, block=min(2048, len(x) // 4)),
            SYMMETRIC.on_workers(),
            _error_of_eigh,
            1,
        )
        yield row("eigh, n=16384, block=2048, 2 workers sharing the GPU", timing, *eigh)
