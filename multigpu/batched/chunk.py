"""Part of a stack ``(..., m, n)`` on one device, as the functions of stacks see it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from multigpu.backend.entries import first_not_finite, scales_for
from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType
from multigpu.backend.select import to_host
from multigpu.errors import SingularMatrixError, not_finite


class Chunk(NamedTuple):
    """Part of a stack: where it starts in the whole, and its own leading shape."""

    backend: Backend
    origin: tuple[int, ...]
    batch: tuple[int, ...]
    dtype: DType

    def locate(self, flat: int) -> tuple[int, ...]:
        within = np.unravel_index(flat, self.batch) if self.batch else ()
        return tuple(start + int(i) for start, i in zip(self.origin, within, strict=True))

    def first(self, mask: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Find a flat stack's first true entry: its matrix in the whole stack, and its place."""
        if not mask.any():
            return None
        matrix, *within = np.unravel_index(int(mask.argmax()), mask.shape)
        return self.locate(int(matrix)), tuple(map(int, within))

    def empty(self, m: int, n: int) -> Array:
        """Allocate a flat stack of column-major matrices."""
        return self.backend.xp.empty((math.prod(self.batch), n, m), self.dtype).swapaxes(1, 2)

    def shaped(self, flat: Array) -> Array:
        return flat.reshape((*self.batch, *flat.shape[1:]))

    def load(self, name: str, x: Array, band: Band = WHOLE) -> Array:
        """Return a private, flat copy of the entries that are read."""
        xp, out = self.backend.xp, self.empty(*x.shape[-2:])
        if not self.batch:  # One matrix may be large, so it takes one pass and no temporaries.
            sums = xp.zeros(x.shape[1])
            self.backend.copy(x, out=out[0], band=band, sums=sums)
            if bad := first_not_finite(out[0], to_host(sums)):
                raise not_finite(name, bad[2], bad[1], bad[0])
            return out
        self.shaped(out.swapaxes(1, 2))[...] = x.swapaxes(-2, -1)
        if band != WHOLE:
            self.clear(out, keep=band)
        if found := self.first(~xp.isfinite(out)):
            raise ValueError(
                f"{name} holds NaN or infinity in matrix {found[0]}, at row {found[1][0]}, "
                f"column {found[1][1]}; replace NaN and infinity with numbers"
            )
        return out

    def copied(self, a: Array) -> Array:
        out = self.empty(*a.shape[1:])
        out.swapaxes(1, 2)[...] = a.swapaxes(1, 2)
        return out

    def normalize(self, a: Array) -> Array:
        """Bring extreme matrices into range, in place. Returns the factors that undo it."""
        backend, real = self.backend, np.finfo(a.dtype).dtype
        if len(a) == 1:
            largest = backend.sizes(a[0])[2].max(keepdims=True)
        else:
            largest = to_host(
                backend.xp.abs(a.swapaxes(1, 2).reshape(len(a), -1).view(real)).max(axis=1)
            )
        if (scales := scales_for(largest, a.dtype)).min() != 1 or scales.max() != 1:
            a.swapaxes(1, 2)[...] *= backend.asarray(scales.astype(real))[:, None, None]
        return backend.asarray((1 / scales).astype(real))

    def clear(self, a: Array, *, keep: Band) -> Array:
        xp = self.backend.xp
        offset = xp.arange(a.shape[1])[:, None] - xp.arange(a.shape[2])
        xp.copyto(a, 0, where=(offset < keep.low) | (offset > keep.high))
        return a

    def check_diagonal(self, a: Array) -> None:
        if found := self.first(a.diagonal(0, 1, 2) == 0):
            raise SingularMatrixError(found[1][0], found[0])
