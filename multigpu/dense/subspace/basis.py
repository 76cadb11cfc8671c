"""An orthonormal basis that grows by blocks, and shrinks at a restart."""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Operator, Side
from multigpu.errors import agreed, not_converged

_INDEPENDENT = 0.7
"""A pass that keeps this share of the squared length of every direction needs no other."""
_PASSES, _PASSES_ON_NOISE = 10, 3


class Basis:
    """With a `mass` matrix M, its vectors are orthonormal in the inner product x^H M y."""

    def __init__(self, blocks: Blocks, side: Side, mass: Operator | None = None) -> None:
        self.blocks, self.mass, self.size, self._side = blocks, mass, 0, side
        self._storage: Array = None
        self._spare: Array = None

    def begin(self, capacity: int) -> None:
        self.size, self._storage, self._spare = 0, None, None
        self._storage = self.blocks.empty(self._side.height, capacity)

    @property
    def vectors(self) -> Array:
        return self._storage[:, : self.size]

    def times(self, c: Array) -> Array:
        return self.blocks.times(self._storage, c)

    def restart(self, c: Array) -> None:
        """Keep only the combinations that the orthonormal columns of `c` give."""
        spare = self.blocks.empty(*self._storage.shape) if self._spare is None else self._spare
        self.size = c.shape[1]
        self.blocks.times(self._storage, c, spare[:, : self.size])
        self._storage, self._spare = spare, self._storage

    def extend(self, t: Array) -> Array:
        """Add as many vectors as `t` has, so that it lies in the span, and return them.

        Directions that `t` lacks are filled at random.
        """
        blocks, new = self.blocks, self._storage[:, self.size : self.size + t.shape[1]]
        both = self._storage[:, : self.size + t.shape[1]]
        new[...] = t
        for number in range(_PASSES):
            gram = blocks.inner(both, self.mass.multiply(new) if self.mass else new)
            c, shares = self._orthonormalizing(gram)
            new[...] = t = blocks.times(both, c)
            if shares[0] >= _INDEPENDENT:
                self.size += t.shape[1]
                return t
            if number >= _PASSES_ON_NOISE - 1:  # Not even rounding has left anything there.
                lost = int(np.count_nonzero(shares < blocks.eps**0.5))
                new[:, :lost] = blocks.random(len(new), lost)
        blocks.backend.synchronize()
        raise agreed(not_converged("the orthogonalization of a basis"))

    def _orthonormalizing(self, gram: Array) -> tuple[Array, Array]:
        """Return the c for which [V T] c is orthonormal and orthogonal to V, given [V T]^H T.

        Also returns the ascending share of each new direction's square that lay outside V. Where
        that is tiny, the direction is inexact (Stathopoulos and Wu, SIAM J. Sci. Comput. 23, 2002).
        """
        blocks, xp = self.blocks, self.blocks.small.xp
        squares = to_host(gram[self.size :].diagonal()).real
        scales = 1 / np.sqrt(np.where(squares > np.finfo(squares.dtype).tiny, squares, 1))
        scales = blocks.as_small(scales)
        overlap = gram[: self.size] * scales
        # Pythagoras gives the Gram matrix of what is left, without another pass over the vectors.
        left = gram[self.size :] * scales * scales[:, None] - overlap.conj().T @ overlap
        identity = xp.eye(len(left), dtype=left.dtype)
        if blocks.is_below(left - identity, blocks.eps**0.5):
            # This is the inverse square root to rounding error, as is usual in a second pass.
            shares, u = np.ones(len(left)), (3 * identity - left) / 2
        else:
            shares, u = blocks.eigh(left)
            u = u * blocks.as_small(np.maximum(shares, blocks.eps).astype(squares.dtype) ** -0.5)
        return xp.concatenate([-overlap @ u, scales[:, None] * u]), shares
