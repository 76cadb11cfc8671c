"""The unitary factor of the polar decomposition, by the QR-based dynamically weighted Halley
iteration, QDWH (Nakatsukasa, Bai and Gygi, SIAM J. Matrix Anal. Appl. 31, 2010).

Each step maps the singular values in [low, 1] towards 1 by the best rational function of type
(3, 2). Six steps suffice in double precision. Singular values below epsilon stay short of 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from multigpu.backend.protocol import LOWER, Array
from multigpu.dense.cholesky import CHOLESKY
from multigpu.dense.combination import Term, combine, part_of
from multigpu.dense.householder import Reflections
from multigpu.dense.measures import measure
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import CHOLESKY_SWEEPS

SPLIT_FLOPS = 48
"""Times n^3, for this iteration and a split of the spectrum, in double precision."""
_CHOLESKY_BELOW = 100
"""The weight c bounds the condition of I + c X X^H."""


def weights(eps: float) -> Iterator[tuple[float, float, float]]:
    """(a, b, c) of each step x -> x (a + b x^2) / (1 + c x^2)."""
    low = eps / 2
    while 1 - low > 4 * eps:
        gamma = math.cbrt(4 * (1 - low**2) / low**4)
        root = math.sqrt(1 + gamma)
        a = root + math.sqrt(8 - 4 * gamma + 8 * (2 - low**2) / (low**2 * root)) / 2
        b = (a - 1) ** 2 / 4
        c = a + b - 1
        yield a, b, c
        low *= (a + b * low**2) / (1 + c * low**2)


def rounding_error(on: Setting, a: Array, frobenius: float) -> float:
    """The most, in Frobenius's norm, that a decomposition built on this iteration may be off.

    A stable one leaves about 8 epsilon times that norm of `a`, or for graded singular values
    n/3 epsilon times the largest. A step of the power method estimates that from below.
    """
    image = product(on, a, np.random.default_rng(0).standard_normal((len(a), 2)).astype(on.dtype))
    largest = measure(on, product(on, a, image, ("C", "N"))).frobenius / (
        measure(on, image).frobenius or 1
    )
    return float(np.finfo(on.dtype).eps) * (40 * frobenius + 4 * len(a) * largest)


def unitary_factor(on: Setting, matrix: Array, bound: float) -> Array:
    """Of a square matrix whose 2-norm is at most `bound`."""
    x = combine(on, matrix.shape, Term(matrix, 1 / bound))
    for a, b, c in weights(float(np.finfo(on.dtype).eps)):
        # X = b/c X + (a - b/c) (I + c X X^H)^-1 X
        damped, scale = _by_cholesky(on, x, c) if c < _CHOLESKY_BELOW else _by_qr(on, x, c)
        x = combine(on, x.shape, Term(x, b / c), Term(damped, scale * (a - b / c)))
        del damped
    return x


def _by_qr(on: Setting, x: Array, c: float) -> tuple[Array, float]:
    # [sqrt(c) X; I] = [Q1; Q2] R, and then the damped matrix is Q1 Q2^H / sqrt(c)
    n = len(x)
    with closing(
        Reflections(on, combine(on, (2 * n, n), Term(x, c**0.5), diagonal=1, below=n))
    ) as f:
        q = f.q()
    upper, lower = (part_of(on, q, rows, slice(n)) for rows in (slice(n), slice(n, 2 * n)))
    del q
    return product(on, upper, lower, ("N", "C")), c**-0.5


def _by_cholesky(on: Setting, x: Array, c: float) -> tuple[Array, float]:
    gram = combine(on, x.shape, Term(product(on, x, x, ("N", "C")), c, band=LOWER), diagonal=1)
    with closing(Stored.factor(on, CHOLESKY, gram)) as factor:
        del gram
        return factor.solve(x, CHOLESKY_SWEEPS, check_condition=False), 1
