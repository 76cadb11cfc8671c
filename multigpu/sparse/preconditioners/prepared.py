"""What the triangular solver and the preconditioners share: work done once, and kept."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from multigpu.backend.entries import IN_RANGE
from multigpu.backend.exponents import shifted
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.reducing import all_finite
from multigpu.backend.sparse_protocol import Csr, Triangular
from multigpu.errors import overflow, unless_closed
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.execution.plan import Handle
from multigpu.runtime.monitoring.formatting import Described, Facts, holdings
from multigpu.sparse.matrix.block import check_finite
from multigpu.sparse.matrix.distributed_csr import DistributedCsr

Made = tuple[DistributedCsr, list[Handle]]
"""A matrix, and what has been stored for each of its blocks."""


def exponent_for(values: Array) -> int:
    """Return the power of two by which both sides of a system with these entries are raised.

    Small entries go up to 1, which loses nothing. Large ones come down only if they are complex,
    since cuSPARSE squares those to divide by them.
    """
    limits = np.finfo(values.dtype)
    parts = values.reshape(-1).view(limits.dtype)
    exponent = math.frexp(max(-float(parts.min()), float(parts.max())) if parts.size else 0)[1]
    if exponent < -IN_RANGE:
        return -exponent
    return min(0, limits.maxexp // 4 - exponent) if values.dtype.kind == "c" else 0


@dataclass
class Triangle(DevicePayload):
    """A triangular matrix on one device. Its analysis is redone after it moves or spills."""

    matrix: Csr
    lower: bool
    _analysed: dict[DType, tuple[Triangular, int]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_analysed": {}}

    def arrays(self) -> Iterable[Array]:
        return self.matrix[:3]

    def _in_range(self, backend: Backend, dtype: DType) -> tuple[Csr, int]:
        a = self.matrix.astype(dtype)
        return a._replace(data=shifted(backend.xp, a.data, by := exponent_for(a.data))), by

    def solve(self, backend: Backend, b: Array, out: Array) -> None:
        if b.dtype not in self._analysed:
            a, exponent = self._in_range(backend, b.dtype)
            self._analysed[b.dtype] = backend.sparse.triangular(a, lower=self.lower), exponent
        solver, exponent = self._analysed[b.dtype]
        solver.solve(shifted(backend.xp, b, exponent), out)

    def analyse(self, backend: Backend, earlier: Triangle | None = None) -> Self:
        """Take over the analyses of an `earlier` triangle of this pattern, if it has any."""
        while earlier and earlier._analysed:
            dtype, (solver, _) = earlier._analysed.popitem()
            if np.can_cast(self.matrix.dtype, dtype):
                a, exponent = self._in_range(backend, dtype)
                solver.update(a)
                self._analysed[dtype] = solver, exponent
        b = backend.xp.zeros(self.matrix.height, self.matrix.dtype)
        self.solve(backend, b, backend.xp.empty_like(b))
        return self


def check_solution(x: Array, b: Array, name: str, first_row: int) -> None:
    if not all_finite(x):
        check_finite(name, b, first_row)
        raise overflow("the solution", x.dtype)


class Prepared(Described):
    _source: DistributedCsr | None

    def __init__(self, source: DistributedCsr) -> None:
        self._source, self._shape, self._dtype = source, source.shape, source.dtype
        self._made: dict[Any, Made] = {}

    @property
    def _matrix(self) -> DistributedCsr:
        return unless_closed(self._source)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The dtype of the matrix."""
        return self._dtype

    def close(self) -> None:
        """Free its memory. Results already taken from it stay valid."""
        self._source, self._made = None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _facts(self) -> Facts:
        rows = {"shape": str(self.shape), "dtype": str(self.dtype)}
        if self._source is None:
            rows["state"] = "closed"
        else:
            made = [m for m in self._made.values() if m[0].executor == self._source.executor]
            rows |= holdings(self._source.executor.held([part for m in made for part in m[1]]))
        return Facts(f"multigpu.sparse.{type(self).__name__}", rows)
