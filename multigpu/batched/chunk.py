"""Part of a stack ``(..., m, n)`` on one device, as the functions of stacks see it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.entries import first_not_finite, scales_for
from multigpu.backend.exponents import is_safe, shift_in_place, shifts_for, smallest_in_columns
from multigpu.backend.protocol import WHOLE, Array, Backend, Band, DType
from multigpu.backend.reducing import all_finite, all_true, first_true, nearby
from multigpu.backend.select import to_host
from multigpu.errors import SingularMatrixError, not_finite, overflow


class Chunk(NamedTuple):
    """Part of a stack: where it starts in the whole, and its own leading shape."""

    backend: Backend
    origin: tuple[int, ...]
    batch: tuple[int, ...]
    dtype: DType
    chosen: tuple[Chunk, Array] | None = None
    """For matrices that were picked from another chunk: that, and their flat indices in it."""

    def only(self, flat: Array) -> Chunk:
        return Chunk(self.backend, (0,), (len(flat),), self.dtype, (self, flat))

    def locate(self, flat: int) -> tuple[int, ...]:
        if self.chosen:
            return self.chosen[0].locate(self.chosen[1][flat])
        within = np.unravel_index(flat, self.batch) if self.batch else ()
        return tuple(start + int(i) for start, i in zip(self.origin, within, strict=True))

    def first(self, mask: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """Find a flat stack's first true entry: its matrix in the whole stack, and its place."""
        if (flat := first_true(mask)) is None:
            return None
        matrix, *within = np.unravel_index(flat, mask.shape)
        return self.locate(int(matrix)), tuple(map(int, within))

    def first_not_finite(self, x: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        return None if all_finite(x) else self.first(~self.backend.xp.isfinite(x))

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
        if found := self.first_not_finite(out):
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
        """Bring extreme matrices into range, in place. Returns their shifts, on the host."""
        backend, real = self.backend, np.finfo(a.dtype).dtype
        if len(a) == 1:
            largest = backend.sizes(a[0])[2].max(keepdims=True)
        else:
            largest = to_host(
                backend.xp.abs(a.swapaxes(1, 2).reshape(len(a), -1).view(real)).max(axis=1)
            )
        shifts = np.frexp(scales_for(largest, a.dtype))[1] - 1
        shift_in_place(backend.xp, a.swapaxes(1, 2), shifts[:, None, None])
        return shifts

    def make_safe(self, a: Array, *, sides: bool = False) -> Any:
        """Shift each matrix, or each right-hand side, into the safe range. Returns the shifts."""
        xp = self.backend.xp
        with np.errstate(all="ignore"):
            (sums,) = nearby(xp.abs(a).sum(axis=1))
        if not a.size or all_true(
            is_safe(sums if sides else sums.max(axis=1), a.dtype, sides=sides)
        ):
            return 0
        sums, smallest = to_host(sums), to_host(smallest_in_columns(xp, a))
        if not sides:
            sums, smallest = sums.max(axis=1, keepdims=True), smallest.min(axis=1, keepdims=True)
        shifts = shifts_for(sums, smallest, a.dtype, sides=sides)[:, None]
        shift_in_place(xp, a, shifts)
        return shifts

    def unshift(self, x: Array, shifts: Any, what: str) -> None:
        """Undo shifts of a flat stack's matrices or columns. `what` names `x` if it overflows."""
        if np.any(shifts):
            shifts = np.reshape(shifts, (len(x), *[1] * (x.ndim - 2), -1))
            shift_in_place(self.backend.xp, x, -shifts)
            self.check_finite(x, what)

    def check_finite(self, x: Array, what: str) -> None:
        if found := self.first_not_finite(x):
            raise overflow(f"{what} of matrix {found[0]}" if found[0] else what, x.dtype)

    def clear(self, a: Array, *, keep: Band) -> Array:
        xp, (_, m, n) = self.backend.xp, a.shape
        if a.size:
            # The mask is a view of one flag for each diagonal, so the host can make it.
            offsets = np.arange(1 - n, m)
            outside = xp.asarray((offsets < keep.low) | (offsets > keep.high))
            xp.copyto(a, 0, where=xp.lib.stride_tricks.as_strided(outside, (m, n), (1, 1))[:, ::-1])
        return a

    def check_diagonal(self, a: Array) -> None:
        if found := self.first(a.diagonal(0, 1, 2) == 0):
            raise SingularMatrixError(found[1][0], found[0])


def on_device(backend: Backend, x: Array, dtype: DType) -> Array:
    """`x` in `dtype`, without expanding any axis along which it only repeats."""
    if isinstance(x, backend.xp.ndarray) and x.dtype == dtype:
        return x
    if x.size and 0 in x.strides:
        compact = x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.strides)]
        return backend.xp.broadcast_to(backend.asarray(compact).astype(dtype, copy=False), x.shape)
    return backend.asarray(x).astype(dtype, copy=False)
