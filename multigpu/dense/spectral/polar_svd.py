"""The SVD of a square matrix from its polar decomposition A = W H, and H = V S V^H."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import (
    in_range,
    measure,
    read,
)
from multigpu.dense.blas.product import product
from multigpu.dense.factorizations.butterfly import Butterfly
from multigpu.dense.factorizations.householder import orthonormalized
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.spectral.polar import rounding_error, unitary_factor
from multigpu.dense.spectral.spectrum import diagonalize
from multigpu.errors import not_converged

_ATTEMPTS = 3

Decomposition = tuple[Tiled | None, Array, Tiled | None]
"""It is (u, s, vh), with s on the host. Without vectors, u and vh are None."""


def by_polar(grid: Grid, given: Tiled, *, vectors: bool) -> Decomposition:
    a, scale, sizes = in_range(read(grid, given))
    n, norm, real = len(a), sizes.frobenius, np.finfo(grid.dtype).dtype
    if not norm:
        u, vh = (combine(grid, a.shape, diagonal=1) if vectors else None for _ in range(2))
        return u, np.zeros(n, real), vh

    tolerance = rounding_error(a, norm)
    for attempt in range(_ATTEMPTS):
        w = _unitary_factor(a, norm, attempt)
        h = product(grid, w, a, ("C", "N"))
        h = combine(grid, a.shape, Term(h, 0.5), Term(h, 0.5, trans="C"))
        residual = measure(combine(grid, a.shape, Term(a), Term(product(grid, w, h), -1)))
        if residual.frobenius <= tolerance:
            break
    else:
        raise grid.failure(not_converged("the polar decomposition"))

    values, v, _ = diagonalize(grid, combine(grid, a.shape, Term(h, -1)), vectors=vectors)
    with np.errstate(over="ignore"):
        s = (np.maximum(-values.astype(np.float64), 0) / scale + 0.0).astype(real)
    if v is None:
        return None, s, None
    del a, h
    # W falls short of unitary where A is singular. Those columns come last, so QR mends them alone.
    u = orthonormalized(grid, product(grid, w, v), n)
    return u, s, combine(grid, w.shape, Term(v, trans="C"))


def _unitary_factor(a: DistributedMatrix, bound: float, attempt: int) -> DistributedMatrix:
    """QR without pivoting can spoil it for a badly scaled matrix, so later attempts mix that."""
    if not attempt:
        return unitary_factor(a, bound)
    mixing = Butterfly(len(a), levels=len(a).bit_length(), seed=attempt)
    return mixing.around(unitary_factor(mixing.around(a), bound), undo=True)
