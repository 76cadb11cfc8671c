"""A problem projected on a basis, whose solutions are the Ritz vectors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.dense.subspace.basis import Basis
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Gram, Operator


class Residuals(NamedTuple):
    """Those of some Ritz vectors, from a fresh product. The last two are on the host."""

    vectors: Array
    norms: Array
    """Each is that for a Ritz vector of length 1."""
    radii: Array
    """An eigenvalue lies about so near each Ritz value."""


class Solution(NamedTuple):
    values: Array
    vectors: list[Array]
    """The eigenvectors, or the left and the right singular vectors."""
    residual: float
    """The largest norm of a residual that `Residuals` does not cover."""
    skew: float
    """The largest entry by which the vectors' inner products differ from the identity."""


class Selection(NamedTuple):
    """The Ritz vectors that a restart keeps, and orthonormal combinations of the rest."""

    kept: Array
    rest: Array
    combinations: Array

    def of(self, blocks: Blocks, coefficients: Array) -> Array:
        parts = [coefficients[:, self.kept], coefficients[:, self.rest] @ self.combinations]
        return blocks.small.xp.concatenate(parts, axis=1)


class Projection(ABC):
    """`operator` is the Hermitian matrix whose eigenvalues the ascending Ritz `values` approach.

    Those are on the host. `coefficients` gives the Ritz vectors in the basis.
    """

    values: Array
    coefficients: Array

    def __init__(self, blocks: Blocks, operator: Operator, mass: Operator | None = None) -> None:
        self.blocks, self.operator, self.mass = blocks, operator, mass
        self._basis = Basis(blocks, operator.columns, mass)

    @property
    def size(self) -> int:
        return self._basis.size

    def begin(self, capacity: int) -> None:
        """Empty the basis, and give it room for so many vectors."""
        self.blocks.expect(capacity)
        self._basis.begin(capacity)
        self._projected = self.blocks.small.xp.zeros((capacity, capacity), self.blocks.dtype)

    def bytes_for(self, vectors: int) -> int:
        """Return this rank's part of so many vectors on each side."""
        return vectors * self.operator.columns.height * self.blocks.dtype.itemsize

    def vectors(self, which: Array) -> Array:
        return self._basis.times(self.coefficients[:, which])

    def norm_from(self, largest: float) -> float:
        """Return the norm of the problem's matrix, given that of `operator`."""
        return largest

    @abstractmethod
    def extend(self, t: Array) -> None:
        """Add the directions `t` to the basis, and find the Ritz vectors."""

    @abstractmethod
    def restart(self, selection: Selection) -> None:
        """Shrink the basis. The Ritz vectors mean nothing until it is next extended."""

    @abstractmethod
    def residuals(self, which: Array) -> Residuals: ...

    @abstractmethod
    def solution(self, which: Array) -> Solution: ...


class Hermitian(Projection):
    """A x = lambda M x, as H = V^H A V on a basis with V^H M V = I."""

    def extend(self, t: Array) -> None:
        before, image = self.size, self.operator.multiply(self._basis.extend(t))
        h = self._projected[: self.size, : self.size]
        h[before:] = self.blocks.inner(image, self._basis.vectors)
        self.values, self.coefficients = self.blocks.eigh(h)

    def restart(self, selection: Selection) -> None:
        self._basis.restart(selection.of(self.blocks, self.coefficients))
        _project(self.blocks, self.values, selection, selection, out=self._projected)

    def residuals(self, which: Array) -> Residuals:
        blocks, mass, x = self.blocks, self.mass, self.vectors(which)
        r = self.operator.multiply(x)
        blocks.subtract(mass.multiply(x) if mass else x, self.values[which], r)
        norms, lengths = blocks.lengths(r), blocks.lengths(x) if mass else 1
        return Residuals(r, norms / lengths, norms * lengths)

    def solution(self, which: Array) -> Solution:
        x = self.vectors(which)
        skew = _skew(self.blocks, x, self.mass.multiply(x) if self.mass else x)
        return Solution(self.values[which], [x], 0, skew)


class Singular(Projection):
    """A v = sigma u, as A V = Q R on two bases, which keeps the small singular values accurate
    (Goldenberg, Stathopoulos and Romero, SIAM J. Sci. Comput. 41, 2019). A is not wide."""

    def __init__(self, blocks: Blocks, a: Operator) -> None:
        super().__init__(blocks, Gram(a))
        self._a, self._left = a, Basis(blocks, a.rows)

    def begin(self, capacity: int) -> None:
        super().begin(capacity)
        self._left.begin(capacity)

    def bytes_for(self, vectors: int) -> int:
        return super().bytes_for(vectors) + vectors * self._a.rows.height * self._a.dtype.itemsize

    def norm_from(self, largest: float) -> float:
        return largest**0.5

    def extend(self, t: Array) -> None:
        before, image = self.size, self._a.multiply(self._basis.extend(t))
        self._left.extend(image)
        r = self._projected[: self.size, : self.size]
        r[:, before:] = self.blocks.inner(self._left.vectors, image)
        self._u, self._s, self.coefficients = self.blocks.svd(r)
        self.values = self._s**2

    def restart(self, selection: Selection) -> None:
        blocks = self.blocks
        s = blocks.as_small(self._s[selection.rest, None].astype(blocks.dtype))
        left = selection._replace(combinations=blocks.orthonormal(s * selection.combinations))
        self._basis.restart(selection.of(blocks, self.coefficients))
        self._left.restart(left.of(blocks, self._u))
        _project(blocks, self._s, left, selection, out=self._projected)

    def _pairs(self, which: Array) -> tuple[Array, Array]:
        return self._left.times(self._u[:, which]), self.vectors(which)

    def residuals(self, which: Array) -> Residuals:
        u, v = self._pairs(which)
        r = self._a.multiply(u, adjoint=True)
        self.blocks.subtract(v, self._s[which], r)
        norms = self.blocks.lengths(r)
        return Residuals(r, norms, norms * self._s[which])

    def solution(self, which: Array) -> Solution:
        blocks, (u, v) = self.blocks, self._pairs(which)
        r = self._a.multiply(v)
        blocks.subtract(u, self._s[which], r)
        skew = max(_skew(blocks, x, x) for x in (u, v))
        return Solution(self._s[which], [u, v], float(blocks.lengths(r).max()), skew)


def _project(blocks: Blocks, values: Array, left: Selection, right: Selection, out: Array) -> None:
    """Fill the corner of `out` with the diagonal matrix of `values`, between two selections."""
    kept, rest = (blocks.as_small(values[these].astype(blocks.dtype)) for these in right[:2])
    first, last = len(kept), len(kept) + right.combinations.shape[1]
    out[...] = 0
    out[:first, :first] = blocks.small.xp.diag(kept)
    out[first:last, first:last] = left.combinations.conj().T * rest @ right.combinations


def _skew(blocks: Blocks, x: Array, y: Array) -> float:
    return float(abs(to_host(blocks.inner(x, y)) - np.eye(x.shape[1])).max())
