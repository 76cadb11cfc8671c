"""A sparse matrix times dense vectors."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cusparse

from multigpu.backend.cuda import descriptors, programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.descriptors import DEFAULT, PLAIN, TYPE, Handle
from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Csr, Step

_SHORT_ROW, _SHORT_ON_AVERAGE = 256, 48
_THREADS, _PACKET_BYTES = programs.VECTOR_THREADS, 16
_MOST_COLUMNS = 16 * (2**16 - 1)
"""Before CUDA 13.1 update 1, cuSPARSE can leave zeros in a product that has more."""


class Product:
    def __init__(self, handle: Handle, a: Csr) -> None:
        self._handle, self.matrix = handle, a
        self._workspaces: dict[tuple[int, ...], Any] = {}

    @cached_property
    def _described(self) -> descriptors.Descriptor:
        return descriptors.sparse(self.matrix)

    @cached_property
    def has_short_rows(self) -> bool:
        a = self.matrix
        if a.blocksize or not 0 < len(a.data) <= _SHORT_ON_AVERAGE * a.height:
            return False
        return int(cupy.diff(a.indptr).max()) <= _SHORT_ROW

    def __call__(self, x: Array, out: Array) -> None:
        a, x, out = self.matrix, descriptors.flat(x), descriptors.flat(out)
        if not (a.data.size and out.size):
            out.fill(0)
        elif a.blocksize:
            arguments = *a[:3], *a.blocksize, x, out, len(out), out.size // len(out)
            multiply = kernel(programs.sparse(a.dtype), "multiply_blocks")
            multiply((-(-out.size // 256),), (256,), arguments)
        elif self._is_narrow(out):
            self._by_kernel(x, out)
        elif out.size // len(out) <= _MOST_COLUMNS:
            self._by_cusparse(x, out)
        else:
            for j in range(0, out.shape[1], _MOST_COLUMNS):
                self._by_cusparse(x[:, j : j + _MOST_COLUMNS], out[:, j : j + _MOST_COLUMNS])

    def advance(self, x: Array, own: slice, step: Step, out: Array) -> None:
        if self._is_narrow(out):
            self._by_kernel(x, out, x[own], step)
        else:
            self(x, product := cupy.empty_like(out))
            step.finish(product, x[own], out)

    def _is_narrow(self, out: Array) -> bool:
        return out.ndim == 2 and out.shape[1] <= _THREADS and self.has_short_rows

    def _by_kernel(self, x: Array, out: Array, own: Array = None, step: Step | None = None) -> None:
        real, (rows, width) = np.finfo(x.dtype).dtype.type, out.shape
        scale, centre, r, weights = step or (1, 0, None, None)
        addresses = [each.data.ptr for each in (x, out, own, r, weights) if each is not None]
        packed = not any(size % _PACKET_BYTES for size in (width * x.itemsize, *addresses))
        packets = width * x.itemsize // _PACKET_BYTES if packed else width
        multiply = kernel(programs.narrow_product(x.dtype), "in_packets" if packed else "singly")
        arguments = *self.matrix[:3], x, out, rows, packets, own, r, weights
        blocks = -(-rows // (_THREADS // packets))
        multiply((blocks,), (_THREADS,), (*arguments, real(scale), real(centre)))

    def _by_cusparse(self, x: Array, out: Array) -> None:
        x = descriptors.aligned(x)
        result = out if descriptors.is_aligned(out) else cupy.empty(out.shape, out.dtype)
        one, zero = descriptors.one_and_zero(x.dtype)
        source, target = descriptors.dense(x), descriptors.dense(result)
        name, ops = ("sp_mv", [PLAIN]) if x.ndim == 1 else ("sp_mm", [PLAIN, PLAIN])
        operands = one, self._described.address, source.address, zero, target.address
        arguments = self._handle(), *ops, *operands, TYPE[x.dtype.char], DEFAULT
        if x.shape not in self._workspaces:
            size = getattr(cusparse, f"{name}_buffer_size")(*arguments)
            self._workspaces[x.shape] = descriptors.workspace(size)
        getattr(cusparse, name)(*arguments, self._workspaces[x.shape].ptr)
        if result is not out:
            out[...] = result
