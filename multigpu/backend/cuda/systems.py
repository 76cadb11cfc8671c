"""A batch of strided systems as the kernels see it: the structs of kernels/systems.cuh.

Everything that shapes and strides decide is worked out once and cached, because a fast solve
takes less time than Python needs to derive it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from multigpu.backend.cuda.programs import Access
from multigpu.backend.protocol import Array, DType

MAX_AXES = 4

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""An operand's shape, its strides in bytes, and its address modulo 16."""


def by_value(pointers: Sequence[int], rest: bytes) -> Array:
    """A struct that begins with `pointers`, as a kernel's argument."""
    packed = struct.pack(f"{len(pointers)}Q", *pointers) + rest
    return np.frombuffer(packed, f"V{len(packed)}")


def indices(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def tiling(rows: int, parts: int, along: int, across: int, floor: float) -> bytes:
    """A `Tiling`, after its pointer."""
    return indices(parts, *divmod(rows, parts), along, across) + struct.pack("d", floor)


class Systems:
    """The layout of (diagonals..., b, x). Systems are numbered in x's order in memory."""

    def __init__(
        self, operands: tuple[Geometry, ...], dtype: DType, axis: int, periodic: bool
    ) -> None:
        shape, x_strides, _ = operands[-1]
        self.dtype, self.periodic, self.n = dtype, periodic, shape[axis]
        self.reach = (len(operands) - 3) // 2
        self._batch = shape[:axis] + shape[axis + 1 :]
        self.count = math.prod(self._batch)

        def strides_along(i: int) -> list[int]:
            return [s[i] // dtype.itemsize if own[i] > 1 else 0 for own, s, _ in operands]

        # Merge the axes that every operand runs through as one; fastest first.
        order = sorted(set(range(len(shape))) - {axis}, key=lambda i: (-abs(x_strides[i]), i))
        self._order = [i - (i > axis) for i in order]
        extents: list[int] = []
        strides: list[list[int]] = []
        for i in reversed(order):
            if extents and strides_along(i) == [s * extents[-1] for s in strides[-1]]:
                extents[-1] *= shape[i]
            elif shape[i] > 1:
                extents.append(shape[i])
                strides.append(strides_along(i))
        self.axes, steps = len(extents), strides_along(axis)

        # A lower diagonal without its first entries starts some rows on.
        missing = [self.n - own[axis] if own[axis] > 1 else 0 for own, _, _ in operands]
        self._offsets = [
            -rows * step * dtype.itemsize * (k < self.reach)
            for k, (rows, step) in enumerate(zip(missing, steps, strict=True))
        ]
        self.interleaved = bool(strides) and abs(strides[0][-1]) < abs(steps[-1])
        """Whether neighbours in memory belong to different systems."""
        self.one_matrix = not any(s for along in strides for s in along[:-2])

        unit = [step == 1 and not rows for step, rows in zip(steps, missing, strict=True)]
        self._aligned = [
            unit[k] and not address and not any(s[k] * dtype.itemsize % 16 for s in strides)
            for k, (_, _, address) in enumerate(operands)
        ]
        self._end_to_end = [
            unit[k] and [s[k] for s in strides] in ([], [self.n]) for k in range(len(operands))
        ]
        spare = max(0, MAX_AXES - self.axes)
        self._fields = indices(
            *steps,
            *(s for along in strides for s in along),
            *[0] * (spare * len(operands)),
            *extents,
            *[1] * spare,
            *(self.axes, self.count, self.n, periodic),
        )

    def access(self, operands: slice, *, full: bool, staging: bool) -> Access:
        """The best way to move these operands, given whether every thread's run is `full`."""
        if full and all(self._aligned[operands]):
            return Access.PACKETS
        if staging and all(self._end_to_end[operands]):
            return Access.STAGED
        return Access.ABREAST if full else Access.STRIDED

    def argument(self, operands: Sequence[Array]) -> Array:
        pointers = [x.data.ptr + offset for x, offset in zip(operands, self._offsets, strict=True)]
        return by_value(pointers, self._fields)

    def in_c_order(self, numbers: Array) -> Array:
        """The flat indices, in C order, of the systems with these numbers."""
        if not self._batch:
            return numbers
        index = np.unravel_index(numbers, [self._batch[i] for i in self._order])
        return np.ravel_multi_index([index[i] for i in np.argsort(self._order)], self._batch)


_cached = lru_cache(maxsize=256)(Systems)


def systems_of(operands: Sequence[Array], axis: int, periodic: bool) -> Systems:
    geometry = tuple((x.shape, x.strides, x.data.ptr % 16) for x in operands)
    return _cached(geometry, operands[-1].dtype, axis, periodic)
