"""Setting the iteration up for each kind of problem, and reading off its answer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.chebyshev import Interval
from multigpu.dense.subspace.davidson import Davidson
from multigpu.dense.subspace.operators import Adjoint, Operator
from multigpu.dense.subspace.projections import Hermitian, Singular
from multigpu.dense.subspace.survey import Survey
from multigpu.dense.subspace.wanted import Wanted
from multigpu.runtime.comm.communicator import Communicator

SLACK = 8
"""Where rounding stops it short of `full_accuracy`, a dense result may be this much worse."""


class Triplets(NamedTuple):
    """Descending singular values on the host, and this rank's rows of their vectors."""

    u: Array
    s: Array
    v: Array


def full_accuracy(size: int, dtype: DType) -> float:
    """Return about the relative residual that a direct method leaves at this order."""
    return float(np.finfo(dtype).eps) * max(48, size**0.5 / 2)


def for_eigenpairs(
    blocks: Blocks,
    a: Operator,
    survey: Survey,
    wanted: Wanted,
    rtol: float,
    mass: Operator | None = None,
) -> Davidson:
    spectrum = None if mass else Interval(survey.low, survey.high)
    return Davidson(Hermitian(blocks, a, mass), wanted, rtol, spectrum, survey.norm)


def eigenpairs_of(iteration: Davidson) -> tuple[Array, Array]:
    """Return the caller's eigenvalues on the host, which may overflow, and their vectors."""
    (values, (x,), *_), projection = iteration.solution(), iteration.projection
    of_mass = projection.mass.scale if projection.mass else 1.0
    values = rescaled(values, of_mass, projection.operator.scale, x.dtype)
    return values, x if of_mass == 1 else x * of_mass**0.5


def for_triplets(communicator: Communicator, a: Operator, k: int, rtol: float) -> Davidson:
    tall = a if a.rows.size >= a.columns.size else Adjoint(a)
    projection = Singular(Blocks(a.backend, communicator, a.dtype), tall)
    return Davidson(projection, Wanted(k, False, True), rtol, Interval(0, 0))


def triplets_of(iteration: Davidson, a: Operator) -> Triplets:
    values, vectors, *_ = iteration.solution()
    u, v = (x[:, ::-1].copy() for x in vectors[:: 1 if a.rows.size >= a.columns.size else -1])
    return Triplets(u, rescaled(values[::-1], 1, a.scale, a.dtype), v)


def rescaled(values: Array, over: float, under: float, dtype: DType) -> Array:
    """Return real values times the ratio of two powers of two, which may itself be out of range."""
    with np.errstate(over="ignore", under="ignore"):
        exact = np.ldexp(values.astype(np.float64), round(np.log2(over) - np.log2(under)))
        return exact.astype(np.finfo(dtype).dtype)
