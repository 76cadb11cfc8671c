"""Preparing a mass matrix without factoring it: its scaling, its definiteness and its condition.

A residual's 2-norm cannot see a mode that has little mass, so a wrong pair would pass as the
lowest. Scaling both matrices by the mass matrix's diagonal removes what units cause, and the
tolerance makes up for the condition that remains.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.entries import scales_for
from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Operator
from multigpu.errors import IndefiniteMassError, not_converged
from multigpu.sparse.spectral.converging import failure

_CHANCE = 1e-8
"""The residual must fall this far below a typical part of it, so a miss is about this likely."""
_STEPS = 100_000
"""Conjugate gradients need about ten times the square root of the condition."""
_HARMLESS_CONDITION, _ATTAINABLE_EPSILONS = 32, 256


class Pencil(NamedTuple):
    """D A D and D M D, where `scales` is this rank's part of the diagonal of D, or None for 1."""

    a: Operator
    mass: Operator
    scales: Array
    condition: float
    """This is at most the condition of `mass`."""

    @classmethod
    def of(cls, blocks: Blocks, a: Operator, mass: Operator) -> Pencil:
        """All ranks raise the same error if `mass` is not positive definite."""
        if (scales := _scales(blocks, mass)) is not None:
            a, mass = _Scaled(blocks, a, scales), _Scaled(blocks, mass, scales)
        return cls(a, mass, scales, _condition(blocks, mass))

    def tightened(self, rtol: float) -> float:
        attainable = _ATTAINABLE_EPSILONS * float(np.finfo(self.a.dtype).eps)
        return min(rtol, max(rtol * _HARMLESS_CONDITION / self.condition, attainable))


class _Scaled(Operator):
    def __init__(self, blocks: Blocks, a: Operator, scales: Array) -> None:
        self.backend, self.dtype, self.tuning = a.backend, a.dtype, a.tuning
        self._a, self.rows, self.columns = a, a.rows, a.columns
        first = float(scales_for(blocks.largest(scales), a.dtype, 0))
        self._inner, self._outer = scales, scales * first
        size = blocks.largest(self.multiply(blocks.random(len(scales), 1)))
        second = float(scales_for(size, a.dtype, 0))
        self._outer, self.scale = self._outer * second, a.scale * first * second

    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        y = self._a.multiply(self._inner * x)
        y *= self._outer
        return y


def _scales(blocks: Blocks, mass: Operator) -> Array | None:
    if (known := mass.diagonal()) is None:
        return None
    diagonal = to_host(known.real)
    if (worst := _peak(blocks, diagonal <= 0))[0]:
        raise failure(blocks.backend, IndefiniteMassError(worst[1]))
    scales = diagonal**-0.5
    if _peak(blocks, diagonal)[0] * _peak(blocks, scales)[0] ** 2 <= 2:
        return None
    return blocks.backend.asarray(scales[:, None])


def _condition(blocks: Blocks, mass: Operator) -> float:
    """Return the ratio of the extreme curvatures that conjugate gradients meet.

    They cannot shrink the part of a residual that belongs to an eigenvalue which is not positive.
    So from a random start they remove the whole residual, or meet a curvature that is not positive.
    """

    def dot(x: Array, y: Array) -> float:
        return float(blocks.inner(x, y)[0, 0].real)

    r = blocks.random(mass.rows.height, 1)
    p, square, least, most = r.copy(), dot(r, r), np.inf, 0.0
    for _ in range(_STEPS):
        energy = dot(p, image := mass.multiply(p))
        if not (curvature := energy / dot(p, p)) > 4 * blocks.eps * most:
            row = _peak(blocks, abs(to_host(p[:, 0])))[1]
            raise failure(blocks.backend, IndefiniteMassError(row))
        least, most = min(least, curvature), max(most, curvature)
        r -= square / energy * image
        previous, square = square, dot(r, r)
        if square <= _CHANCE**2:
            return most / least
        p = r + square / previous * p
        blocks.communicator.progress.report()
    raise failure(blocks.backend, not_converged("the check that M is positive definite"))


def _peak(blocks: Blocks, values: Array) -> tuple[float, int]:
    """Return the largest of all ranks' values, and the first row that has it."""
    row = int(np.argmax(values)) if len(values) else 0
    own = float(values.max(initial=0)), row, len(values)
    sizes, rows, heights = zip(*blocks.communicator.allgather_objects(own), strict=True)
    rank = int(np.argmax(sizes))
    return sizes[rank], sum(heights[:rank]) + rows[rank]
