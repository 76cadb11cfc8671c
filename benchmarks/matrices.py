"""Dense test matrices whose entries are hashes of their indices, so any GPU can make any block."""

from __future__ import annotations

from functools import cache
from typing import Any

import cupy
import numpy as np

import multigpu as mg


@cache
def _entries() -> Any:
    return cupy.ElementwiseKernel(
        "int64 row, int64 column, float64 shift",
        "float64 out",
        """
        const bool mirrored = shift != 0 && row < column;
        unsigned long long h = mirrored ? column << 32 | row : row << 32 | column;
        for (int round = 0; round < 3; ++round) h = (h ^ h >> 29) * 0x9e3779b97f4a7c15ull + 1;
        out = (h >> 11) / 4503599627370496.0 - 1 + (row == column ? shift : 0);
        """,
    )


def block(n: int, definite: bool, rows: tuple[int, int], columns: tuple[int, int]) -> Any:
    """Uniform in (-1, 1); if `definite`, symmetric too, with 2 sqrt(n) added to the diagonal."""
    return _entries()(cupy.arange(*rows)[:, None], cupy.arange(*columns), 2 * n**0.5 * definite)


def whole(n: int, definite: bool) -> Any:
    return block(n, definite, (0, n), (0, n))


def _chunk(n: int, definite: bool, block_info: dict) -> Any:
    return block(n, definite, *block_info[None]["array-location"])


def lazy(n: int, definite: bool, chunks: tuple[int, int]) -> Any:
    import dask.array as da

    sizes = da.core.normalize_chunks(chunks, (n, n))
    return da.map_blocks(_chunk, n, definite, chunks=sizes, meta=cupy.empty((0, 0)))


def right_hand_side(n: int) -> Any:
    return np.random.default_rng(0).standard_normal(n)


def backward_error(x: Any, definite: bool) -> float:
    """Of a solution for `right_hand_side`, in the infinity norm."""
    x = cupy.asarray(mg.to_numpy(x).ravel())
    n, b = len(x), cupy.asarray(right_hand_side(len(x)))
    residual = norm = 0.0
    for start in range(0, n, 512):
        rows = block(n, definite, (start, min(start + 512, n)), (0, n))
        residual = np.maximum(residual, float(abs(b[start : start + 512] - rows @ x).max()))
        norm = max(norm, float(abs(rows).sum(axis=1).max()))
    return residual / (norm * float(abs(x).max()) + float(abs(b).max()))
