"""Measuring a result's columns afresh: on the workers, and in double precision."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array, Trans
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import measure
from multigpu.dense.blas.product import product
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output


def in_double(*operands: Array) -> Context:
    context = Context.of(*operands, block=None)
    return context._replace(dtype=np.result_type(context.dtype, np.float64))


def times(a: Any, x: Array, *, adjoint: bool = False) -> Array:
    """Return A X or A^H X, for a dense or a sparse A."""
    if isinstance(a, mg.sparse.SparseArray):
        return (a.H if adjoint else a) @ x.astype(in_double(x).dtype)
    function, cost = partial(_times, "C" if adjoint else "N"), Cost(a.shape, 1, 0, "in place")
    results = [Result((a.shape[adjoint], *x.shape[1:]))]
    return in_double(a, x).run("residual", function, a, x, cost=cost, results=results).arrays[0]


def _times(op: Trans, grid: Grid, a: Tiled, x: Tiled) -> Output:
    return Output([product(grid, a, x, (op, "N"))])


def lengths(x: Array, minus: Array = None, weights: Any = 1.0) -> Array:
    """Return the 2-norms of the columns of ``x - minus * weights``, on the host."""
    operands = [x] if minus is None else [x, minus]
    function, cost = partial(_lengths, weights), Cost((len(x), x.size // len(x)), 2, 0, "in place")
    return in_double(*operands).run("residual", function, *operands, cost=cost).note


def _lengths(weights: Any, grid: Grid, x: Tiled, *minus: Tiled) -> Output:
    terms = Term(x), *(Term(y, -weights) for y in minus)
    return Output(note=lengths_of(combine(grid, grid.distribution(x.shape, x.tiling()), *terms)))


def lengths_of(x: DistributedMatrix) -> Array:
    """Return the columns' 2-norms. Each column is scaled, so that its squares stay in range."""
    scales = np.ldexp(1.0, -np.frexp(measure(x).largest)[1].clip(-1000, 1000))
    return np.sqrt(measure(combine(x.grid, x.distribution, Term(x, scales))).squares) / scales


def orthogonality(x: Array, mx: Array = None) -> float:
    """Return the largest modulus in X^H X - I, or given M X, in X^H M X - I."""
    operands, cost = [x] if mx is None else [x, mx], Cost(x.shape, 2, 0, "in place")
    return in_double(*operands).run("residual", _orthogonality, *operands, cost=cost).note


def _orthogonality(grid: Grid, *operands: Tiled) -> Output:
    gram = product(grid, operands[0], operands[-1], ("C", "N"))
    sizes = measure(combine(grid, gram.distribution, Term(gram), diagonal=-1))
    return Output(note=float(sizes.largest.max()) if sizes.are_finite else np.nan)


def worst(errors: Array, scales: Array) -> float:
    """Return the largest quotient. Where a scale is zero, the error itself counts."""
    return float((errors / np.where(scales, scales, 1)).max(initial=0))
