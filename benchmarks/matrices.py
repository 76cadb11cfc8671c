"""Dense test matrices whose entries are hashes of their indices, so any GPU can make any block."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

import multigpu as mg
from multigpu.runtime.execution.executor import executor_of
from multigpu.runtime.execution.placement import place_matrix


@cache
def _entries() -> Any:
    return cupy.ElementwiseKernel(
        "int64 row, int64 column, bool symmetric, float64 shift",
        "float64 out",
        """
        const bool mirrored = symmetric && row < column;
        unsigned long long h = mirrored ? column << 32 | row : row << 32 | column;
        for (int round = 0; round < 3; ++round) h = (h ^ h >> 29) * 0x9e3779b97f4a7c15ull + 1;
        out = (h >> 11) / 4503599627370496.0 - 1 + (row == column ? shift : 0);
        """,
    )


class Matrix(NamedTuple):
    """Uniform in (-1, 1), with `shift` times the square root of its order added to the diagonal."""

    rows: int
    columns: int
    symmetric: bool = False
    shift: float = 0

    def block(self, rows: tuple[int, int], columns: tuple[int, int]) -> Any:
        indices = cupy.arange(*rows)[:, None], cupy.arange(*columns)
        return _entries()(*indices, self.symmetric, self.shift * self.rows**0.5)

    def whole(self) -> Any:
        return self.block((0, self.rows), (0, self.columns))

    def lazy(self, chunks: tuple[int, int]) -> Any:
        import dask.array as da

        sizes = da.core.normalize_chunks(chunks, self[:2])
        return da.map_blocks(_chunk, self._asdict(), chunks=sizes, meta=cupy.empty((0, 0)))

    def on_workers(self, block: int | None = None) -> Any:
        """Square, in the layout of the factorizations."""
        resources = executor_of(self.lazy(self[:2])).resources()
        chunks = self.rows, block or place_matrix(resources, self[:2], 8 * self.rows**2).block
        return mg.asarray(self.lazy(chunks), chunks=chunks if block else "auto")

    def _strips(self) -> Iterator[Any]:
        step = 2**25 // self.columns
        for start in range(0, self.rows, step):
            yield self.block((start, min(start + step, self.rows)), (0, self.columns))

    def times(self, x: Any) -> Any:
        """On the host, and by no code of ours."""
        return np.concatenate([(strip @ cupy.asarray(x)).get() for strip in self._strips()])

    def backward_error(self, x: Any) -> float:
        """Of a solution for `right_hand_side`, in the infinity norm."""
        x, b = mg.to_numpy(x).ravel(), right_hand_side(self.rows)
        norm = max(float(abs(strip).sum(axis=1).max()) for strip in self._strips())
        return abs(b - self.times(x)).max() / (norm * abs(x).max() + abs(b).max())

    def error_of_factor(self, factor: Any) -> float:
        return self.backward_error(factor.solve(right_hand_side(self.rows)))

    def residual(self, *factors: Any) -> float:
        """Of a product of matrices and diagonals, on a random vector."""
        y = x = right_hand_side(self.columns)
        for factor in reversed(factors):
            y = mg.to_numpy(factor) * y if factor.ndim == 1 else mg.to_numpy(mg.matmul(factor, y))
        return distance(y, self.times(x))


def _chunk(fields: dict, block_info: dict) -> Any:
    return Matrix(**fields).block(*block_info[None]["array-location"])


def definite(n: int) -> Matrix:
    return Matrix(n, n, symmetric=True, shift=2)


def right_hand_side(n: int) -> Any:
    return np.random.default_rng(0).standard_normal(n)


def distance(x: Any, expected: Any) -> float:
    return float(np.linalg.norm(mg.to_numpy(x) - expected) / np.linalg.norm(expected))


def loss_of_orthogonality(q: Any) -> float:
    """Of the columns, on a random vector."""
    x = right_hand_side(q.shape[1])
    return distance(mg.matmul(mg.matmul(q, x), q), x)
