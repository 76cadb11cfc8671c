"""A batch of strided systems as the kernels see it: the `Systems` of kernels/systems.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from multigpu.backend.protocol import Array

MAX_AXES = 4


def by_value(*fields: int) -> Array:
    """A struct of 64-bit fields, as a kernel's argument."""
    return np.array([(fields,)], [("fields", np.int64, (len(fields),))])


class Systems:
    """Views (dl, d, du, b, x) with equal batch shapes, solved along their last axes.

    Systems are numbered in the order that x has in memory.
    """

    def __init__(self, operands: Sequence[Array], *, periodic: bool) -> None:
        x = operands[-1]
        self.operands, self.periodic = operands, periodic
        self.dtype, self.n = x.dtype, x.shape[-1]
        self.count = math.prod(x.shape[:-1])
        self._order = sorted(range(x.ndim - 1), key=lambda axis: -abs(x.strides[axis]))

        # Merge the axes that every operand runs through as one; fastest first.
        self._extents: list[int] = []
        self._strides: list[list[int]] = []
        for axis in reversed(self._order):
            if x.shape[axis] == 1:
                continue
            strides = [operand.strides[axis] // x.itemsize for operand in operands]
            if self._extents and strides == [s * self._extents[-1] for s in self._strides[-1]]:
                self._extents[-1] *= x.shape[axis]
            else:
                self._extents.append(x.shape[axis])
                self._strides.append(strides)
        self._steps = [operand.strides[-1] // x.itemsize for operand in operands]

    @property
    def axes(self) -> int:
        return len(self._extents)

    @property
    def interleaved(self) -> bool:
        """Whether neighbours in memory belong to different systems."""
        return bool(self._strides) and abs(self._strides[0][-1]) < abs(self._steps[-1])

    def in_c_order(self, numbers: Array) -> Array:
        """The flat indices, in C order, of the systems with these numbers."""
        shape = self.operands[-1].shape[:-1]
        index = np.unravel_index(numbers, [shape[axis] for axis in self._order])
        return np.ravel_multi_index([index[i] for i in np.argsort(self._order)], shape)

    def argument(self, *, full_partitions: bool = False) -> Array:
        size, padding = self.dtype.itemsize, [0] * (MAX_AXES - self.axes)
        fields: list[int] = []
        packets = full_partitions
        for i, (operand, step) in enumerate(zip(self.operands, self._steps, strict=True)):
            short = operand.shape[-1] < self.n
            base = operand.data.ptr - (step * size if short and i == 0 else 0)
            strides = [axis[i] for axis in self._strides]
            aligned = base % 16 == 0 and all(stride * size % 16 == 0 for stride in strides)
            packets = packets and step == 1 and aligned and not short
            fields += [base, step, *strides, *padding]
        flags = int(self.periodic), int(packets)
        return by_value(*fields, self.count, self.n, *flags, self.axes, *self._extents, *padding)
