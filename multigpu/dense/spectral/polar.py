"""The unitary factor of the polar decomposition, by the QR-based dynamically weighted Halley
iteration, QDWH (Nakatsukasa, Bai and Gygi, SIAM J. Matrix Anal. Appl. 31, 2010).

Each step maps the singular values in [low, 1] towards 1 by the best rational function of type
(3, 2). Six steps suffice in double precision. Singular values below epsilon stay short of 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from multigpu.backend.protocol import LOWER
from multigpu.dense.blas.combination import combine, part_of
from multigpu.dense.blas.measures import (
    measure,
)
from multigpu.dense.blas.product import product
from multigpu.dense.factorizations import cholesky
from multigpu.dense.factorizations.householder import Reflections
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.redistribution import Term

SPLIT_FLOPS = 48
"""This iteration and a split of the spectrum take so many times n^3 flops in double precision."""
MATRICES = 7
"""They take the memory of about so many matrices."""
_CHOLESKY_BELOW = 100
"""The weight c bounds the condition of I + c X X^H."""


def weights(eps: float) -> Iterator[tuple[float, float, float]]:
    """Yield (a, b, c) of each step x -> x (a + b x^2) / (1 + c x^2)."""
    low = eps / 2
    while 1 - low > 4 * eps:
        gamma = math.cbrt(4 * (1 - low**2) / low**4)
        root = math.sqrt(1 + gamma)
        a = root + math.sqrt(8 - 4 * gamma + 8 * (2 - low**2) / (low**2 * root)) / 2
        b = (a - 1) ** 2 / 4
        c = a + b - 1
        yield a, b, c
        low *= (a + b * low**2) / (1 + c * low**2)


def rounding_error(a: DistributedMatrix, frobenius: float) -> float:
    """Return the most, in Frobenius's norm, that a decomposition by this iteration may be off.

    A stable one leaves about 8 epsilon times that norm of `a`, or for graded singular values
    n/3 epsilon times the largest. A step of the power method estimates that from below.
    """
    grid, start = a.grid, np.random.default_rng(0).standard_normal((len(a), 2)).astype(a.dtype)
    image = product(grid, a, Chunked.replicated(start))
    length = measure(image).frobenius or 1
    largest = measure(product(grid, a, image, ("C", "N"))).frobenius / length
    return float(np.finfo(a.dtype).eps) * (40 * frobenius + 4 * len(a) * largest)


def unitary_factor(matrix: DistributedMatrix, bound: float) -> DistributedMatrix:
    """Return that of a square matrix whose 2-norm is at most `bound`."""
    grid = matrix.grid
    x = combine(grid, matrix.shape, Term(matrix, 1 / bound))
    for a, b, c in weights(float(np.finfo(grid.dtype).eps)):
        # X = b/c X + (a - b/c) (I + c X X^H)^-1 X
        damped, scale = _by_cholesky(x, c) if c < _CHOLESKY_BELOW else _by_qr(x, c)
        x = combine(grid, x.shape, Term(x, b / c), Term(damped, scale * (a - b / c)))
        del damped
    return x


def _by_qr(x: DistributedMatrix, c: float) -> tuple[DistributedMatrix, float]:
    # [sqrt(c) X; I] = [Q1; Q2] R, and then the damped matrix is Q1 Q2^H / sqrt(c)
    grid, n = x.grid, len(x)
    q = Reflections.of(grid, combine(grid, (2 * n, n), Term(x, c**0.5), diagonal=1, below=n)).q()
    upper, lower = (part_of(q, rows, slice(n)) for rows in (slice(n), slice(n, 2 * n)))
    del q
    return product(grid, upper, lower, ("N", "C")), c**-0.5


def _by_cholesky(x: DistributedMatrix, c: float) -> tuple[DistributedMatrix, float]:
    grid = x.grid
    gram = combine(grid, x.shape, Term(product(grid, x, x, ("N", "C")), c, band=LOWER), diagonal=1)
    factor = cholesky.factor(grid, gram)
    del gram
    return factor.solve(x, grid.dtype)[0], 1
