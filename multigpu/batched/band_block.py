"""Band systems that are whole on one device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, Banded, Breakdown, DType, Findings
from multigpu.batched import sensitivity
from multigpu.batched.chunk import on_device
from multigpu.errors import SingularMatrixError


class Options(NamedTuple):
    dtype: DType
    axis: int
    periodic: bool
    raises: bool


@lru_cache
def singular_tolerance(n: int, dtype: DType) -> float:
    """The size, relative to its column, at which one of n pivots is only rounding error."""
    return min(float(np.finfo(dtype).eps) * max(n, 16), 2**-13)


def solve_block(
    backend: Backend, origin: tuple[int, ...], options: Options, *operands: Array
) -> Array:
    dtype, axis, periodic, raises = options
    *diagonals, b = placed(backend, operands, dtype)
    x, breakdown = solve_and_judge(backend, diagonals, b, axis, periodic=periodic)
    if breakdown and raises:
        raise singular(breakdown, x.shape, axis, origin)
    return x


def placed(backend: Backend, operands: Sequence[Array], dtype: DType) -> list[Array]:
    """Return (diagonals..., b) on the device, where a constant diagonal is sent only once."""
    return [
        backend.constant(x.astype(dtype, copy=False))
        if x.size == 1 and isinstance(x, np.ndarray)
        else on_device(backend, x, dtype)
        for x in operands
    ]


def solve_on_device(
    backend: Backend,
    diagonals: Sequence[Array],
    b: Array,
    axis: int,
    *,
    periodic: bool = False,
    tolerance: float | None = None,
) -> tuple[Array, Findings]:
    if not (x := result_for(backend, diagonals, b, axis)).size:
        return x, Findings()
    tolerance = tolerance or singular_tolerance(x.shape[axis], b.dtype)
    return x, backend.solve_banded(Banded(diagonals, b, axis, periodic, tolerance), out=x)


def solve_and_judge(
    backend: Backend, diagonals: Sequence[Array], b: Array, axis: int, *, periodic: bool = False
) -> tuple[Array, Breakdown | None]:
    """Solve, and find the first singular system, whether its pivots or its solution show it."""
    x, (breakdown, grown) = solve_on_device(backend, diagonals, b, axis, periodic=periodic)
    if not len(grown):
        return x, breakdown
    xp = backend.xp
    lines, *diagonals = (xp.moveaxis(v, axis, -1) for v in (x, *diagonals))
    batch = lines.shape[:-1]

    def respond(chosen: Array, rounding: Array) -> Array:
        own = [sensitivity.picked(xp, v, batch, chosen) for v in diagonals]
        errors = sensitivity.probes(xp, _moduli_times(xp, own, rounding, periodic=periodic))
        own = [v[None] for v in own]
        return solve_on_device(backend, own, errors.astype(x.dtype), 2, periodic=periodic)[0]

    found = sensitivity.first_singular(xp, grown, batch, lines[..., None], respond)
    return x, earliest(breakdown, found)


def earliest(*found: Breakdown | None) -> Breakdown | None:
    return min(filter(None, found), default=None)


def _moduli_times(
    xp: ModuleType, diagonals: Sequence[Array], x: Array, *, periodic: bool = False
) -> Array:
    """Return |A| x, for systems along the last axis."""
    out, n = xp.zeros_like(x), x.shape[-1]
    for k, diagonal in enumerate(diagonals, start=-(len(diagonals) // 2)):
        if periodic:
            out += xp.abs(diagonal) * xp.roll(x, -k, -1)
        elif (inside := n - abs(k)) > 0:
            head, tail = slice(inside), slice(-inside, None)
            rows, columns = (tail, head) if k < 0 else (head, tail)
            out[..., rows] += xp.abs(diagonal[..., rows]) * x[..., columns]
    return out


def result_for(backend: Backend, diagonals: Sequence[Array], b: Array, axis: int) -> Array:
    shape = list(b.shape)
    for diagonal in diagonals:
        if diagonal.shape != b.shape:
            for i, size in enumerate(diagonal.shape):
                shape[i] = size if shape[i] == 1 and i != axis else shape[i]
    like_b = b.flags.f_contiguous and tuple(shape) == b.shape
    return backend.xp.empty(shape, b.dtype, "F" if like_b else "C")


def singular(
    breakdown: Breakdown, shape: Sequence[int], axis: int, origin: Sequence[int]
) -> SingularMatrixError:
    """The error, with the global position, for a block of this shape that starts at `origin`."""
    within = np.unravel_index(breakdown.system, [*shape[:axis], 1, *shape[axis + 1 :]])
    where = [start + int(i) for start, i in zip(origin, within, strict=True)]
    return SingularMatrixError(breakdown.pivot, (*where[:axis], *where[axis + 1 :]))
