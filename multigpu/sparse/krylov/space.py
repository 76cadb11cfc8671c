"""Vectors shared among the ranks of a loop, as the iterations see them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from multigpu.backend.exponents import shift_in_place, shifted
from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.backend.sparse_protocol import Csr, Product, Ratio
from multigpu.sparse.krylov.residuals import residual_of
from multigpu.sparse.operators.csr_operator import CsrPart
from multigpu.sparse.operators.rank import Part, Precondition, Rank

ONE = Ratio()


def space_for(rank: Rank, part: Part) -> Space:
    if isinstance(part, CsrPart):
        part.block.check_finite("A")
        return CsrSpace(rank, part)
    return OperatorSpace(rank, part)


class Space:
    """Vector operations on this rank's rows. Their scalars are allreduced, so all ranks agree.

    A vector may stand for `width` vectors side by side, and a scalar then has a value for each.
    """

    def __init__(self, rank: Rank, extent: int, below: int) -> None:
        """A vector's rows start at `below` in an array of `extent`, which has room for ghosts."""
        self.rank, self.backend, self.dtype = rank, rank.backend, rank.dtype
        self.communicator, self._extent = rank.communicator, extent
        self.preconditioner: Precondition | None = None
        self._own, self._shift = slice(below, below + len(rank.share)), 0
        self.begin(1)

    def begin(self, width: int) -> None:
        """Forget all vectors, and from now on take so many side by side."""
        self.width, self.vectors = width, self.backend.sparse.vectors(self.dtype, width)
        self._with_ghosts: dict[int, tuple[Array, Array]] = {}

    def normalize_matrix(self) -> int:
        """Raise the matrix by a power of two if its squares are out of range, and return that."""
        return self._shift

    def normalize(self, x: Array) -> Array:
        """Raise a vector, or each column, to about 1 by a power of two, and return those."""
        shifts = -np.frexp(np.minimum(self.largest(x)[0], np.finfo(x.dtype).max))[1]
        shift_in_place(self.backend.xp, x, shifts)
        return shifts

    def vector(self, sides: tuple[int, ...] | None = None) -> Array:
        """Return a zero vector with space around it for the ghosts, so a product need not copy."""
        return self.basis(1, sides)[1][0]

    def basis(self, count: int, sides: tuple[int, ...] | None = None) -> tuple[Array, list[Array]]:
        """Return so many such vectors, as one array and one by one."""
        sides = (self.width,) * (self.width > 1) if sides is None else sides
        all_rows = self.backend.xp.zeros(
            (count, self._extent + -self._extent % 4, *sides), self.dtype
        )
        each = [whole[self._own] for whole in all_rows]
        for own, whole in zip(each, all_rows, strict=True):
            self._with_ghosts[id(own)] = own, whole[: self._extent]
        return all_rows[:, self._own], each

    def _allreduced(self, sums: Array) -> list[Ratio]:
        if len(sums):
            self.communicator.allreduce(sums)
        return [Ratio(1, (sums[i],)) for i in range(len(sums))]

    def multiply(self, x: Array, *, out: Array, dots: Sequence[Array] = ()) -> list[Ratio]:
        """Set out = A x, for an `x` from `vector`, and return d^H out for each d in `dots`."""
        self.rank.count(2 * len(dots) * out.size)
        return self._allreduced(self._multiply(x, out, dots))

    def _multiply(self, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        raise NotImplementedError

    def combine(
        self, *terms: tuple[Ratio, Array], out: Array, dots: Sequence[Array] = ()
    ) -> list[Ratio]:
        """Set `out` to the sum of the terms, and return d^H out for each d in `dots`.

        `out` may be the first term's vector.
        """
        self.rank.count(2 * (len(terms) - 1 + len(dots)) * terms[0][1].size)
        return self._allreduced(self.vectors.combine(out, terms, dots))

    def dot(self, x: Array, y: Array) -> Ratio:
        """Return x^H y."""
        return self.combine((ONE, y), out=None, dots=[x])[0]

    def lengths(self, x: Array) -> Array:
        """Return the 2-norms on the host."""
        self.vectors.resume()
        return np.sqrt(abs(to_host(self.dot(x, x).over[0])))

    def residual(self, x: Array, b: Array, *, out: Array) -> Array:
        """Set out = b - A x, and return its norms on the host."""
        raise NotImplementedError

    def conj(self, z: Ratio) -> Ratio:
        return Ratio(1, (z.over[0].conj(),)) if self.dtype.kind == "c" else z

    def largest(self, *arrays: Array) -> Array:
        """Return on the host each array's largest modulus by column. NaN counts as infinity."""
        xp = self.backend.xp
        # For a single column, CuPy has the maximum prebuilt only along the last axis.
        sizes = xp.stack([abs(x).T.max(axis=-1) for x in arrays]).astype(np.float64)
        return to_host(
            self.communicator.allreduce(xp.where(xp.isnan(sizes), np.inf, sizes), largest=True)
        )

    def precondition(self, r: Array, *, out: Array) -> Array:
        """Return M^-1 r in `out`, or `r` itself if there is no preconditioner."""
        if not self.preconditioner:
            return r
        # M belongs to the unshifted matrix, and half the shift on each side keeps it in range.
        xp, half = self.backend.xp, self._shift // 2
        self.preconditioner(shifted(xp, r, -half), out)
        shift_in_place(xp, out, half - self._shift)
        return out


class OperatorSpace(Space):
    """For a dense matrix or a function."""

    def __init__(self, rank: Rank, part: Part) -> None:
        super().__init__(rank, len(rank.share), 0)
        self._part, self._operator = part, part.open(rank, "A")
        self._shift = round(np.log2(self._operator.scale))
        self.mean: complex = 0
        """Products are with A minus this multiple of the identity."""

    def residual(self, x: Array, b: Array, *, out: Array) -> Array:
        blocks = (v if v.ndim == 2 else v[:, None] for v in (x, b))
        out[...] = residual_of(self.rank, self._part, self._operator, *blocks).reshape(out.shape)
        return self.lengths(out)

    def _multiply(self, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        out[...] = self._operator.multiply(x if x.ndim == 2 else x[:, None]).reshape(out.shape)
        if self.mean:
            out -= self.mean * x
        return self.vectors.combine(None, [(ONE, out)], dots) if dots else ()


class CsrSpace(Space):
    """For a sparse matrix, whose product is fused with the inner products."""

    def __init__(self, rank: Rank, part: CsrPart) -> None:
        super().__init__(rank, part.block.matrix.width, part.block.below)
        self.part, self._ghosts = part, part.ghosts(rank)
        self.use(part.block.matrix)

    def use(self, a: Csr) -> None:
        """From now on multiply by `a`, which has the block's columns."""
        self.matrix = a.astype(self.dtype)
        self._product: Product = self.backend.sparse.product(self.matrix)

    def normalize_matrix(self) -> int:
        a, xp, limits = self.matrix, self.backend.xp, np.finfo(self.dtype)
        parts = a.data.reshape(-1).view(limits.dtype)
        ends = xp.stack([parts.min(), parts.max()]) if parts.size else xp.zeros(1)
        if abs(exponent := int(np.frexp(self.largest(ends)[0])[1])) > limits.maxexp // 4:
            self._shift = -exponent
            self.use(a._replace(data=shifted(xp, a.data, self._shift)))
        return self._shift

    def _multiply(self, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        self._ghosts.fill(x, whole := self._with_ghosts[id(x)][1])
        self.rank.count(2 * self.matrix.data.size * out.size // max(len(out), 1))
        return self.vectors.multiply(self._product, whole, out, dots)

    def residual(self, x: Array, b: Array, *, out: Array) -> Array:
        """It is computed in double precision, because rounding in single could hide all of it."""
        self.vectors.resume()
        if (wide := np.result_type(self.dtype, np.float64)) == self.dtype:
            self.multiply(x, out=out)
            (square,) = self.combine((-ONE, out), (ONE, b), out=out, dots=[out])
            return np.sqrt(abs(to_host(square.over[0])))
        space = CsrSpace(replace(self.rank, dtype=wide), self.part)
        space.begin(self.width)
        if self._shift:
            space.use(self.matrix)
        precise, r = space.vector(), space.vector()
        precise[:] = x
        norms = space.residual(precise, b.astype(wide), out=r)
        out[:] = r
        return norms
