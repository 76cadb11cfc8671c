"""Vectors shared among the ranks of a loop, as the iterations see them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from multigpu.backend.exponents import shift_in_place, shifted
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import to_host
from multigpu.backend.sparse_protocol import Csr, Product, Ratio
from multigpu.runtime.comm.ghosts import Ghosts
from multigpu.runtime.monitoring.telemetry import Curve, flops_in
from multigpu.sparse.matrix.block import Block
from multigpu.sparse.preconditioners.incomplete import Factors

ONE = Ratio()


class Space:
    """Vector operations on this rank's rows. Their scalars are allreduced, so all ranks agree."""

    def __init__(
        self,
        backend: Backend,
        block: Block,
        ghosts: Ghosts,
        dtype: DType,
    ) -> None:
        self.backend, self.communicator, self.dtype = backend, ghosts.communicator, dtype
        self.vectors = backend.sparse.vectors(dtype)
        self.factors: Factors | None = None
        self.flops, self._reported = 0.0, 0.0
        self._block, self._ghosts, self._height = block, ghosts, len(block.rows)
        self._with_ghosts: dict[int, tuple[Array, Array]] = {}
        self._shift = 0
        self.use(block.matrix)

    def use(self, a: Csr) -> None:
        """From now on multiply by `a`, which has the block's columns."""
        self.matrix, self._nnz = a.astype(self.dtype), a.data.size
        self._product: Product = self.backend.sparse.product(self.matrix)

    def normalize_matrix(self) -> int:
        """Raise the matrix by a power of two if its squares are out of range, and return that."""
        a, xp, limits = self.matrix, self.backend.xp, np.finfo(self.dtype)
        parts = a.data.reshape(-1).view(limits.dtype)
        ends = xp.stack([parts.min(), parts.max()]) if parts.size else xp.zeros(1)
        if abs(exponent := int(np.frexp(self.largest(ends)[0])[1])) > limits.maxexp // 4:
            self._shift = -exponent
            self.use(a._replace(data=shifted(xp, a.data, self._shift)))
        return self._shift

    def normalize(self, x: Array) -> Array:
        """Raise a vector, or each column, to about 1 by a power of two, and return those."""
        shifts = -np.frexp(np.minimum(self.largest(x)[0], np.finfo(x.dtype).max))[1]
        shift_in_place(self.backend.xp, x, shifts)
        return shifts

    def vector(self, sides: tuple[int, ...] = ()) -> Array:
        """Return a zero vector with space around it for the ghosts, so a product need not copy."""
        whole = self.backend.xp.zeros((self._block.matrix.width, *sides), self.dtype)
        own = whole[self._block.below : self._block.below + self._height]
        self._with_ghosts[id(own)] = own, whole
        return own

    def _allreduced(self, sums: Array) -> list[Ratio]:
        if len(sums):
            self.communicator.allreduce(sums)
        return [Ratio(1, (sums[i : i + 1],)) for i in range(len(sums))]

    def multiply(self, x: Array, *, out: Array, dots: Sequence[Array] = ()) -> list[Ratio]:
        """Set out = A x, for an `x` from `vector`, and return d^H out for each d in `dots`."""
        whole = self._with_ghosts[id(x)][1]
        self._ghosts.fill(x, whole)
        self.flops += 2 * (self._nnz * out.size // max(self._height, 1) + len(dots) * out.size)
        return self._allreduced(self.vectors.multiply(self._product, whole, out, dots))

    def combine(
        self, *terms: tuple[Ratio, Array], out: Array, dots: Sequence[Array] = ()
    ) -> list[Ratio]:
        """Set `out` to the sum of the terms, and return d^H out for each d in `dots`.

        `out` may be the first term's vector.
        """
        self.flops += 2 * (len(terms) - 1 + len(dots)) * terms[0][1].size
        return self._allreduced(self.vectors.combine(out, terms, dots))

    def dot(self, x: Array, y: Array) -> Ratio:
        """Return x^H y."""
        return self.combine((ONE, y), out=None, dots=[x])[0]

    def residual(self, x: Array, b: Array, *, out: Array) -> float:
        """Set out = b - A x, and return its norm.

        It is computed in double precision, because rounding in single could hide all of it.
        """
        self.vectors.resume()
        if (wide := np.result_type(self.dtype, np.float64)) != self.dtype:
            space = Space(self.backend, self._block, self._ghosts, wide)
            if self._shift:
                space.use(self.matrix)
            precise, r = space.vector(), space.vector()
            precise[:] = x
            norm = space.residual(precise, b.astype(wide), out=r)
            out[:] = r
            return norm
        self.multiply(x, out=out)
        (square,) = self.combine((-ONE, out), (ONE, b), out=out, dots=[out])
        return math.sqrt(abs(square.over[0].item()))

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
        if not self.factors:
            return r
        # M belongs to the unshifted matrix, and half the shift on each side keeps it in range.
        xp, half = self.backend.xp, self._shift // 2
        self.factors.solve(self.backend, shifted(xp, r, -half), out)
        shift_in_place(xp, out, half - self._shift)
        self.flops += 2 * sum(len(t.matrix.data) for t in self.factors.triangles)
        return out

    def report(self, curve: Curve | None = None) -> None:
        flops = flops_in(self.dtype, self.flops - self._reported)
        self.communicator.progress.report(flops, None if self.communicator.rank else curve)
        self._reported = self.flops
