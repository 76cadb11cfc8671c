"""`multigpu lstsq`: the shortest least-squares solution, from files."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from functools import partial

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.cli import columns, inputs, reach, residuals
from multigpu.cli.job import Job, Results, warn
from multigpu.cli.workers import cluster_for
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.product import product
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.runtime.data.operands import common_dtype


def run(arguments: Namespace) -> None:
    job = Job(arguments, ["a", "b"], ["rcond", "decimal"])
    a = inputs.matrix(arguments.a, arguments, square=False)
    (m, n), b = a.shape, inputs.right_hand_sides(arguments.b, arguments, a.shape[0])
    if b.shape[:1] != (m,) or not b.size:
        raise ValueError(
            "B must have as many rows as A, and at least one column, "
            f"but their shapes are {a.shape} and {b.shape}"
        )
    job.check_shape((n, *b.shape[1:]))
    a, dtype, count = inputs.dense(a, arguments.a), common_dtype(a, b), math.prod(b.shape[1:])
    with cluster_for(arguments) as cluster:
        if (results := job.begin(cluster, streams=False)) is None:
            a, b = reach.readable(a, arguments.a, cluster), reach.readable(b, arguments.b, cluster)
            x, found = _fit(mg.asarray(a), mg.asarray(b), arguments)
            results = job.write(reach.writable(x, arguments.output, cluster), lambda notes: found)

    if (rank := results["rank"]) < min(m, n):
        warn(f"the rank is only {rank} of {min(m, n)}, so X is the shortest of many solutions")
    job.report(
        {"m": m, "n": n, "right_hand_sides": count, "dtype": str(dtype), **results},
        f"fitted {m} x {n} {dtype}",
        f"rank {rank}" + (f", condition {results['condition']:.3g}" if rank else ""),
        f"residual norm {results['residual_norm']:.10g}, optimality {results['optimality']:.2e}",
    )


def _fit(a: Array, b: Array, arguments: Namespace) -> tuple[Array, Results]:
    start = time.perf_counter()
    x, _, rank, s = mg.lstsq(a, b, rcond=arguments.rcond, block=arguments.block)
    seconds, s = time.perf_counter() - start, mg.to_numpy(s).astype(np.float64)
    norm, cost = s[0] or 1, Cost(a.shape, 1, 0, "in place")
    function = partial(_optimality, norm)
    lengths, optimality = columns.in_double(a, b).run("residual", function, a, x, b, cost=cost).note
    # A singular value that counts as zero leaves that much of the gradient.
    dropped, advice = s[rank:].max(initial=0) / norm, "scale A and B"
    residuals.check(optimality, max(a.shape), x.dtype, advice, "optimality", dropped)
    return x, {
        "seconds": seconds,
        "rank": int(rank),
        "condition": float(s[0] / s[rank - 1]) if rank else None,
        "residual_norm": float(lengths.max()),
        "optimality": optimality,
    }


def _optimality(norm: float, grid: Grid, a: Tiled, x: Tiled, b: Tiled) -> Output:
    """The note has the residuals' norms, and the worst |A^H r| / (|A| (|A| |x| + |b|))."""
    r = combine(
        grid, grid.distribution(b.shape, b.tiling()), Term(b), Term(product(grid, a, x), -1)
    )
    of_x, of_b = (columns.lengths_of(combine(grid, v.shape, Term(v))) for v in (x, b))
    scales = np.maximum(norm * of_x + of_b, np.finfo(np.float64).tiny)
    gradient = product(grid, a, combine(grid, r.distribution, Term(r, 1 / scales)), ("C", "N"))
    return Output(note=(columns.lengths_of(r), float(columns.lengths_of(gradient).max() / norm)))
