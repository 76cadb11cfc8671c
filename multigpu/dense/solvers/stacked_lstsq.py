"""Least squares and pseudo-inverses for a chunk of a stack, from each matrix's SVD."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from multigpu.backend.exponents import shift_in_place
from multigpu.backend.protocol import Array
from multigpu.backend.reducing import along
from multigpu.batched.chunk import Chunk
from multigpu.batched.fusing import fused_first
from multigpu.dense.spectral.svd import svd_of_chunk
from multigpu.runtime.monitoring.telemetry import named


def _inverted(chunk: Chunk, cutoff: float, a: Array) -> tuple[Array, Array, Array, Array, Any]:
    """Return flat stacks of u, s, v s^+ and which values count, for a times 2 to the last."""
    xp, a = chunk.backend.xp, chunk.load("a", a)
    shifts = chunk.normalize(a) if a.size else np.zeros(len(a), int)
    (s, u, vh), _ = svd_of_chunk(chunk.only(np.arange(len(a))), True, a)
    counts = s > cutoff * s[:, :1].astype(np.float64)
    inverses = xp.where(counts, 1 / s, 0)
    return u, s, vh.conj().swapaxes(1, 2) * inverses[:, None], counts, shifts


@named("pinv")
@fused_first("pinv")
@np.errstate(all="ignore")
def pinv(chunk: Chunk, cutoff: float, a: Array) -> tuple[list[Array], None]:
    u, _, v, _, shifts = _inverted(chunk, cutoff, a)
    x = chunk.backend.matmul_stack(v, u.conj().swapaxes(1, 2))
    shift_in_place(chunk.backend.xp, x, shifts[:, None, None])
    chunk.check_finite(x, "the pseudo-inverse")
    return [chunk.shaped(x)], None


@named("lstsq")
@fused_first("lstsq")
@np.errstate(all="ignore")
def lstsq(chunk: Chunk, cutoff: float, a: Array, b: Array) -> tuple[list[Array], None]:
    xp, product = chunk.backend.xp, chunk.backend.matmul_stack
    # One matrix for all the right-hand sides is decomposed once.
    of_a = chunk._replace(batch=a.shape[:-2]) if a.size == math.prod(a.shape[-2:]) > 0 else chunk
    (u, s, v, counts, shifts), b = _inverted(of_a, cutoff, a), chunk.load("b", b)
    of_sides = chunk.make_safe(b, sides=True)
    c = product(u.conj().swapaxes(1, 2), b) * counts[:, :, None]
    x, errors = product(v, c), b - product(u, c)
    shift_in_place(xp, x, shifts[:, None, None] - of_sides)
    shift_in_place(xp, errors, -of_sides)
    chunk.check_finite(x, "the solution")
    of_a.unshift(s, shifts, "a singular value")
    of_each = (
        xp.broadcast_to(y, (len(x), *y.shape[1:])).copy() for y in (along("sum", counts, 1), s)
    )
    results = x, (xp.abs(errors) ** 2).sum(axis=1), *of_each
    return [chunk.shaped(result) for result in results], None
