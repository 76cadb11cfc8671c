"""The steps for each column of a blocked reduction."""

from __future__ import annotations

from collections.abc import Callable

import cupy
import numpy as np

from multigpu.backend.cuda import programs
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.cuda.matrices import leading_dimension
from multigpu.backend.protocol import Array

_THREADS, _MOST_BLOCKS = programs.REFLECTOR_THREADS, 16


def _over(name: str, x: Array, *arguments: object) -> None:
    blocks = min(-(-len(x) // _THREADS), _MOST_BLOCKS)
    kernel(programs.reflectors(x.dtype), name)((blocks,), (_THREADS,), (x, len(x), *arguments))


class CudaReflectors:
    def make(self, x: Array, reflector: Array) -> None:
        _over("make_reflector", x, reflector, len(reflector) - len(x))

    def hermitian_product(
        self, a: Array, rows: Array, columns: Array, order: int
    ) -> Callable[[Array, Array], None]:
        """It reads only the lower triangle, and adds in a fixed order."""
        if not a.size:
            return lambda v, out: out.fill(0)
        program, (height, width) = programs.reflectors(a.dtype), programs.hermitian_tile(a.dtype)
        of_tiles, add_up = (kernel(program, name) for name in ("multiply_tiles", "add_tiles"))
        tiles = -(-len(rows) // height), -(-len(columns) // width)
        # Tiles above the diagonal leave their sums at zero.
        sums = (
            cupy.zeros((tiles[1], len(rows)), a.dtype),
            cupy.zeros((tiles[0], len(columns)), a.dtype),
        )
        indices = rows.astype(np.int32), columns.astype(np.int32)
        places = cupy.full((2, order), -1, np.int32)
        for place, own in zip(places, (rows, columns), strict=True):
            place[own] = cupy.arange(len(own), dtype=np.int32)
        matrix, blocks = (a, leading_dimension(a), *a.shape, *indices, *sums), (-(-order // 32),)
        parts = *sums, *a.shape, *tiles, places, order

        def multiply(v: Array, out: Array) -> None:
            of_tiles(tiles, (32, 8), (*matrix, v))
            add_up(blocks, (32, 16), (*parts, out))

        return multiply

    def complete(self, reflector: Array, y: Array, left: Array, right: Array) -> None:
        _over("complete_reflector", y, reflector, left, right, leading_dimension(left))
