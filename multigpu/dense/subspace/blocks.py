"""Arithmetic on blocks of vectors whose rows are shared, and on their small coefficients."""

from __future__ import annotations

import numpy as np

from multigpu.backend.entries import copied
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import CPU, to_host
from multigpu.dense.factorizations.householder import thin_qr
from multigpu.runtime.comm.communicator import Communicator

_ON_HOST_UP_TO = 64
"""Small problems up to this order are solved sooner by LAPACK than by a GPU."""
_SEED = 0x5EED_5BAC
"""No test matrix is likely to be made of the same random numbers."""


class Blocks:
    """Small matrices belong to the backend `small`, and are the same on every rank.

    Their decompositions are not unique, so all ranks take those of the first.
    """

    def __init__(self, backend: Backend, communicator: Communicator, dtype: DType) -> None:
        self.backend, self.communicator, self.dtype = backend, communicator, dtype
        self.small: Backend = CPU
        self.eps = float(np.finfo(dtype).eps)
        self._rng = backend.xp.random.default_rng([_SEED, communicator.rank])

    def expect(self, order: int) -> None:
        """Prepare for small matrices of at most this order."""
        self.small = CPU if order <= _ON_HOST_UP_TO else self.backend

    def empty(self, height: int, width: int) -> Array:
        return self.backend.xp.empty((height, width), self.dtype)

    def random(self, height: int, width: int) -> Array:
        real = np.finfo(self.dtype).dtype
        x = self._rng.standard_normal((height, width * self.dtype.itemsize // real.itemsize), real)
        return x.view(self.dtype)

    def as_small(self, x: Array) -> Array:
        return to_host(x) if self.small is CPU else self.small.asarray(x)

    def inner(self, x: Array, y: Array) -> Array:
        """Return x^H y."""
        out = self.empty(x.shape[1], y.shape[1])
        self.backend.gemm(1, y.T, x.T, 0, out.T, trans_b="C")
        return self.as_small(self.communicator.allreduce(out))

    def times(self, x: Array, c: Array, out: Array = None) -> Array:
        """Return the first columns of `x` times a small matrix."""
        c = self.backend.asarray(self.small.xp.ascontiguousarray(c, self.dtype))
        out = self.empty(len(x), c.shape[1]) if out is None else out
        self.backend.gemm(1, c.T, x[:, : len(c)].T, 0, out.T)
        return out

    def subtract(self, x: Array, factors: Array, out: Array) -> None:
        """Subtract `x` from `out`, with a real factor from the host for each column."""
        out -= x * self.backend.asarray(factors.astype(np.finfo(self.dtype).dtype))

    def lengths(self, x: Array) -> Array:
        """Return the 2-norm of each column, on the host."""
        return np.sqrt(self.communicator.allreduce(self.backend.sizes(x)[1].copy()))

    def largest(self, x: Array) -> float:
        """Return the largest modulus of all ranks' entries."""
        own = np.array([self.backend.sizes(x)[2].max(initial=0)], np.float64)
        return float(self.communicator.allreduce(own, largest=True)[0])

    def is_below(self, c: Array, limit: float) -> bool:
        """Whether a small matrix's 1-norm is at most `limit`, by the first rank's reckoning."""
        norm = self.small.sizes(c)[0].max(keepdims=True)
        return bool(self.communicator.broadcast(norm, 0)[0] <= limit)

    def eigh(self, h: Array) -> tuple[Array, Array]:
        """Return the ascending eigenvalues on the host, and the eigenvectors."""
        vectors = self._stack_of(h)
        values = self.small.eigh_stack(vectors, vectors=True)
        return to_host(self._agreed(values[0])).astype(np.float64), self._agreed(vectors[0])

    def svd(self, r: Array) -> tuple[Array, Array, Array]:
        """Return u, the ascending singular values on the host, and v."""
        u, s, vh, declined = self.small.svd_stack(self._stack_of(r), vectors=True)
        if declined:
            u, s, vh = map(self.as_small, CPU.svd_stack(to_host(r)[None], vectors=True)[:3])
        u, s, v = (self._agreed(x[..., ::-1]) for x in (u[0], s[0], vh[0].conj().T))
        return u, to_host(s).astype(np.float64), v

    def orthonormal(self, c: Array) -> Array:
        """Return as many orthonormal columns, whose first ones span the same as the first of c."""
        return self._agreed(thin_qr(self.small, copied(self.small, c))[0])

    def _stack_of(self, c: Array) -> Array:
        return c.T.copy().T[None]

    def _agreed(self, c: Array) -> Array:
        return self.communicator.broadcast(self.small.xp.ascontiguousarray(c), 0)
