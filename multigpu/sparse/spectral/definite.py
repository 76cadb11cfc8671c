"""Making sure that a sparse mass matrix is positive definite, without factoring it.

Conjugate gradients cannot shrink the part of a residual that belongs to an eigenvalue which is not
positive. So from a random start they either remove the whole residual, or meet a direction whose
curvature is not positive.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.dense.subspace.blocks import Blocks
from multigpu.errors import IndefiniteMassError, not_converged
from multigpu.sparse.spectral.csr_operator import CsrOperator

_CHANCE = 1e-8
"""The residual must fall this far below a typical part of it, so a miss is about this likely."""


def reason_to_refuse(m: CsrOperator, first_row: int, blocks: Blocks) -> Exception | None:
    """Return the same on all ranks. Scaling the matrix to a unit diagonal keeps the steps few."""
    diagonal = to_host(m.diagonal().real)
    if (worst := _largest(blocks, diagonal <= 0, first_row))[0]:
        return IndefiniteMassError(worst[1])
    scales = blocks.backend.asarray(diagonal[:, None] ** -0.5)

    def dot(x: Array, y: Array) -> float:
        return float(blocks.inner(x, y)[0, 0].real)

    r = blocks.random(len(scales), 1)
    p, square = r.copy(), dot(r, r)
    for _ in range(10 * m.rows.size + 100):
        image = scales * m.multiply(scales * p)
        if not (curvature := dot(p, image)) > 4 * blocks.eps * dot(p, p):
            return IndefiniteMassError(_largest(blocks, abs(to_host(p[:, 0])), first_row)[1])
        r -= square / curvature * image
        previous, square = square, dot(r, r)
        if square <= _CHANCE**2:
            return None
        p = r + square / previous * p
        blocks.communicator.progress.report()
    return not_converged("the check that M is positive definite")


def _largest(blocks: Blocks, values: Array, first_row: int) -> tuple[float, int]:
    """Return the largest of all ranks' values, and the first row that has it."""
    own = float(values.max()), first_row + int(np.argmax(values))
    return max(blocks.communicator.allgather_objects(own), key=lambda pair: pair[0])
