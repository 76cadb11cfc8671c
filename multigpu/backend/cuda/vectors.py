"""The vector updates of an iteration, fused with their inner products."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from multigpu.backend.cuda import programs, staging
from multigpu.backend.cuda.compiler import kernel
from multigpu.backend.protocol import Array, DType
from multigpu.backend.sparse_protocol import RECORDS, Ratio, Terms

_THREADS = programs.VECTOR_THREADS
_MOST_BLOCKS = 4096
"""The same on every GPU, so that sums are taken in the same order."""
_pack_term, _TERMS = struct.Struct("Q2d4Q").pack, np.dtype("V168")
_pack_dots, _DOTS = struct.Struct("5Q").pack, np.dtype("V40")
_ONE = Ratio()


def _two(arrays: Sequence[Array]) -> list[int]:
    assert len(arrays) <= 2
    return [x.data.ptr for x in arrays] + [0] * (2 - len(arrays))


class Vectors:
    def __init__(self, dtype: DType) -> None:
        self._wide = np.result_type(dtype, np.float64)
        self._combine, self._multiply, self._record = (
            kernel(programs.vectors(dtype), name) for name in ("combine", "multiply", "record")
        )
        self._log, self._finished = cupy.zeros(2 + RECORDS), cupy.zeros(1, np.uint32)
        self._of_block = cupy.empty(2 * _MOST_BLOCKS, self._wide)
        self._nothing = cupy.empty(0, self._wide)

    def _dots(self, dots: Sequence[Array]) -> tuple[Array, Array]:
        results = cupy.empty(len(dots), self._wide) if dots else self._nothing
        scratch = (x.data.ptr for x in (results, self._of_block, self._finished))
        return results, np.frombuffer(_pack_dots(*_two(dots), *scratch), _DOTS)

    def combine(self, out: Array, terms: Terms, dots: Sequence[Array]) -> Array:
        size = terms[0][1].size
        if not size:
            return cupy.zeros(len(dots), self._wide)
        packed = b"".join(
            _pack_term(x.data.ptr, r.constant.real, r.constant.imag, *_two(r.over), *_two(r.under))
            for r, x in terms
        )
        results, wanted = self._dots(dots)
        given = np.frombuffer(packed.ljust(_TERMS.itemsize, b"\0"), _TERMS)
        blocks = min(-(-size // (4 * _THREADS)), _MOST_BLOCKS)
        self._combine((blocks,), (_THREADS,), (out, given, wanted, size, self._log))
        return results

    def multiply(self, a: Any, x: Array, out: Array, dots: Sequence[Array]) -> Array:
        if out.ndim > 1 or not a.has_short_rows:
            a(x, out)
            return self.combine(None, [(_ONE, out)], dots) if dots else self._nothing
        results, wanted = self._dots(dots)
        blocks = min(-(-len(out) // _THREADS), _MOST_BLOCKS)
        self._multiply((blocks,), (_THREADS,), (*a.matrix[:3], x, out, wanted, len(out), self._log))
        return results

    def record(self, value: Array, enough: float) -> None:
        self._record((1,), (1,), (value, np.float64(enough), self._log))

    def read(self) -> tuple[list[float], bool]:
        log = staging.start_reading(self._log.data.ptr, self._log.nbytes).view(np.float64)
        self._log[1:2].fill(0)
        cupy.cuda.get_current_stream().synchronize()
        return log[2 : 2 + int(log[1])].tolist(), bool(log[0])

    def resume(self) -> None:
        self._log.fill(0)
