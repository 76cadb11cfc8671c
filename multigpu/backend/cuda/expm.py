"""Batched matrix exponentials: fused kernels for small matrices, batched cuBLAS for the rest."""

from __future__ import annotations

import cupy

from multigpu.backend import taylor
from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import Array


def expm(a: Array, product: taylor.Product, *, tensor: bool) -> Array:
    count, n, _ = a.shape
    fused = programs.expm(n, a.dtype, tensor=tensor)
    if fused is None:
        return taylor.expm(cupy, product, a, slice_bytes=2**28)
    program, per_block = fused
    out = cupy.empty_like(a)
    grid = (-(-count // per_block),)
    kernel(program, "expm")(grid, (program.macro("THREADS"),), (a, out, count, n))
    return out
