"""Smoothing by Chebyshev polynomials of the fourth kind in D^-1 A (Lottes, Numer. Linear Algebra
Appl. 30, 2023), which need only products, and the top of the spectrum."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr, Step
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Operator
from multigpu.dense.subspace.survey import Survey
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.sparse.operators.rank import Rank

_DEGREE = 3


def reciprocal(x: Array) -> Array:
    """Return 1 / x, with zeros left as they are."""
    zeros = x == 0
    return ~zeros / (x + zeros)


class Smoother:
    """Its vectors are `extended`: they have room for the ghosts, round this rank's rows."""

    def __init__(self, rank: Rank, a: Csr, ghosts: Ghosts, inverse: Array, radius: float) -> None:
        """`inverse` is that of the diagonal, and `radius` bounds the eigenvalues of D^-1 A."""
        self._rank, self.ghosts, self._radius, self._entries = rank, ghosts, radius, len(a.data)
        self._product = rank.backend.sparse.product(a.astype(rank.dtype))
        self._inverse = inverse.astype(rank.dtype, copy=False)

    def extended(self, like: Array) -> Array:
        return self._rank.backend.xp.empty((self.ghosts.extent, *like.shape[1:]), like.dtype)

    def advance(self, x: Array, step: Step, out: Array) -> None:
        self.ghosts.fill(own := x[self.ghosts.own], x)
        self._product.advance(x, step, out, own)
        self._rank.count(2 * self._entries * out.size // max(len(out), 1))

    def smoothed(self, b: Array, x: Array = None) -> Array:
        """Return an extended x that is nearer to A^-1 b. The given one, or zero, is used up."""
        own, older, first = self.ghosts.own, self.extended(b), x is None
        if first:
            inverse = self._inverse if b.ndim == 1 else self._inverse[:, None]
            _scaled_product(b, inverse, 4 / 3 / self._radius, (x := self.extended(b))[own])
        for i in range(first, _DEGREE):
            # x += gamma (x - older) + beta D^-1 (b - A x)
            gamma, beta = max(0, 2 * i - 1) / (2 * i + 3), (8 * i + 4) / (2 * i + 3) / self._radius
            of_older = 0 if i == first else -gamma
            self.advance(
                x, Step(-beta, 1 + gamma, of_older, b, beta, rows=self._inverse), older[own]
            )
            x, older = older, x
        return x


def _scaled_product(x: Array, y: Array, factor: float, out: Array) -> None:
    np.multiply(x, y, out=out)
    out *= factor


class _Scaled(Operator):
    """D^-1/2 A D^-1/2, with the moduli of the diagonal."""

    def __init__(self, rank: Rank, a: Csr, ghosts: Ghosts, inverse: Array) -> None:
        self.backend, self.dtype, (self.rows, self.columns) = rank.backend, rank.dtype, rank.sides
        self._product, self._ghosts = rank.backend.sparse.product(a), ghosts
        self._roots = np.sqrt(abs(inverse)).astype(a.dtype)

    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        y = self._ghosts.extended(x[:, 0] * self._roots)
        out = self.backend.xp.empty(len(x), x.dtype)
        self._product.advance(y, Step(rows=self._roots), out)
        return out[:, None]


def radius_of(rank: Rank, a: Csr, ghosts: Ghosts, inverse: Array) -> float:
    """Estimate the spectral radius of D^-1 A, from above."""
    blocks = Blocks(rank.backend, rank.communicator, rank.dtype)
    survey = Survey.of(blocks, _Scaled(rank, a, ghosts, inverse))
    # Lanczos can be far too high if A is not Hermitian, but the infinity norm always holds.
    xp, sums = rank.backend.xp, rank.backend.xp.empty(a.height, np.finfo(a.dtype).dtype)
    sizes = rank.backend.sparse.product(a._replace(data=abs(a.data)))
    sizes.advance(xp.ones(a.width, sums.dtype), Step(rows=abs(inverse)), sums)
    return max(min(max(-survey.low, survey.high), blocks.largest(sums[:, None])), 1)
