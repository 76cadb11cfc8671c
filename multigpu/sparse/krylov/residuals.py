"""True residuals of an operator. Rounding in single precision could hide all of one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.subspace.operators import Operator
from multigpu.sparse.operators.rank import Part, Rank
from multigpu.sparse.operators.whole_vectors import FunctionPart


def residual_of(rank: Rank, part: Part, a: Operator, x: Array, b: Array) -> Array:
    """Return b - A x for blocks, where `a` is the opened `part`.

    It is computed in double precision, unless a function gives the product.
    """
    wide = np.result_type(rank.dtype, np.float64)
    if wide == rank.dtype or isinstance(part, FunctionPart):
        return b - a.multiply(x)
    precise = part.open(replace(rank, dtype=wide), "A")
    return (b - precise.multiply(x.astype(wide)) * (a.scale / precise.scale)).astype(rank.dtype)
