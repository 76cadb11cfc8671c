"""The largest singular triplets of a dense matrix, by iteration on its chunks as they lie."""

from __future__ import annotations

from multigpu.dense.context import Context
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output
from multigpu.dense.subspace.problems import SLACK, for_triplets, full_accuracy, triplets_of
from multigpu.dense.subspace.tiles import TUNING, TileOperator, cost_in_place
from multigpu.dense.subspace.wanted import Wanted
from multigpu.errors import not_converged

_FROM_ORDER = {"cpu": 256, "cuda": 2048}
"""One device finds all triplets of a square matrix of this order as soon as a few."""
_WIDEST_SHARE = 1 / 12
_LEAST_PRODUCTS = 300


def cost_if_it_pays(context: Context, shape: tuple[int, int], k: int) -> Cost | None:
    backend, wanted, n = context.executor.backend_name, Wanted(k, False, True), min(shape)
    start = 0 if context.spread else _FROM_ORDER[backend] * (n / max(shape)) ** 0.5
    pays = wanted.block(TUNING[backend]) <= _WIDEST_SHARE * (n - start)
    return cost_in_place(context, shape, wanted) if pays else None


def solve(k: int, vectors: bool, grid: Grid, given: Tiled) -> Output:
    """Raises `ConvergenceError` after about as many flops as the whole decomposition takes."""
    a = TileOperator(grid, given, "a")
    iteration = for_triplets(grid.world, a, k, full_accuracy(max(given.shape), grid.dtype))
    budget = max(_LEAST_PRODUCTS * iteration.wanted.block(a.tuning), 3 * min(given.shape))
    iteration.widest = int(_WIDEST_SHARE * min(given.shape))
    while iteration.goes_on and iteration.products < budget:
        with grid.task("svd", "iterate", len(iteration.residuals)):
            iteration.step()
    with grid.task("svd", "check"):
        if not iteration.has_converged(SLACK):
            raise grid.failure(not_converged("the search for a few singular values"))
    u, s, v = triplets_of(iteration, a)
    pair = a.left.as_matrix(u), Term(a.right.as_matrix(v), trans="C")
    return Output([s, *pair] if vectors else [s], finite="a singular value")
