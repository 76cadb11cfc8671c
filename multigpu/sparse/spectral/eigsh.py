"""A few eigenpairs at an end of a Hermitian matrix's spectrum."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from multigpu.backend.counting import Counting
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.select import backend_of
from multigpu.dense.checks import check_count
from multigpu.dense.context import Context, Result
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.dense.run import Output
from multigpu.dense.spectral.generalized import mass_factor
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Operator
from multigpu.dense.subspace.problems import eigenpairs_of, for_eigenpairs
from multigpu.dense.subspace.survey import Survey, asymmetry
from multigpu.dense.subspace.tiles import TileOperator, cost_in_place
from multigpu.dense.subspace.wanted import Wanted
from multigpu.runtime.comm.communicator import Communicator
from multigpu.runtime.data.operands import (
    as_operand,
    check_choice,
    common_dtype,
    is_dask,
    positive_integer,
    tolerance,
)
from multigpu.runtime.execution.plan import Plan
from multigpu.sparse.krylov import looping
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.array import is_sparse, square
from multigpu.sparse.matrix.building import asarray
from multigpu.sparse.matrix.inputs import as_library_matrix, compressed
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.matrix.placing import aligned, executor_for, one_block_each, placed
from multigpu.sparse.preconditioners.incomplete import Factors
from multigpu.sparse.preconditioners.preconditioner import Preconditioner, source_of
from multigpu.sparse.spectral.converging import Task, Verdict, failure, in_range, reporting
from multigpu.sparse.spectral.csr_operator import TUNING, CsrOperator
from multigpu.sparse.spectral.definite import reason_to_refuse

_ENDS = {"smallest": (True, False), "largest": (False, True), "magnitude": (True, True)}


class _Options(NamedTuple):
    wanted: Wanted
    rtol: float
    maxiter: int


def eigsh(
    A: Any,
    k: int = 6,
    *,
    which: Literal["smallest", "largest", "magnitude"] = "smallest",
    M: Any = None,
    preconditioner: Preconditioner | None = None,
    rtol: float = 1e-8,
    maxiter: int | None = None,
) -> tuple[Array, Array]:
    """(w, v) with ``A @ v == M @ v * w``: k ascending eigenvalues, each as often as it occurs.

    The columns of v are orthonormal, or with `M`, ``v^H M v`` is the identity. Each residual is at
    most `rtol` times the 2-norms of A and of its vector, as computed afresh.

    Parameters
    ----------
    A : sparse or dense (n, n)
        Hermitian, with both triangles stored.
    which
        "smallest" and "largest" count the sign, and "magnitude" asks for the largest moduli.
    M : sparse or dense (n, n)
        Hermitian and positive definite, with both triangles stored.
    preconditioner
        For "smallest": from `ic0`, `ilu0` or `jacobi`, of a positive definite matrix that is close
        to A, or to A plus a multiple of M.
    maxiter
        The most blocks of directions to add. By default 10 n, and at least 100.

    Raises
    ------
    ConvergenceError
        If a residual is still too large. Its `result` is (w, v) so far.
    NotPositiveDefiniteError
        If `M` is not positive definite.

    Examples
    --------
    >>> import multigpu as mg, scipy.sparse
    >>> w, v = mg.sparse.eigsh(scipy.sparse.diags_array([5.0, 1, 3, 1]), k=3)
    >>> w.round(8), v.shape
    (array([1., 1., 3.]), (4, 3))
    """
    check_choice("which", which, tuple(_ENDS))
    given = {"A": A} if M is None else {"A": A, "M": M}
    given = {name: x if is_sparse(x) else as_operand(x, name) for name, x in given.items()}
    shape, n = _check_shapes(given), given["A"].shape[0]
    limit = max(10 * n, 100) if maxiter is None else positive_integer("maxiter", maxiter)
    options = _Options(Wanted(check_count(k, shape), *_ENDS[which]), tolerance("rtol", rtol), limit)
    if source_of(preconditioner, shape) and which != "smallest":
        raise ValueError(f"a preconditioner helps only with which='smallest', not {which!r}")

    if preconditioner or is_sparse(given["A"]):
        matrices = [square(_as_sparse(x, name), name) for name, x in given.items()]
        (w, v), verdict = _of_sparse(matrices, preconditioner, options)
    else:
        (w, v), verdict = _of_dense([_as_dense(x) for x in given.values()], options)
    remedy = "raise maxiter" + ", or give a preconditioner" * (which == "smallest")
    verdict.check("eigsh", (w, v), options.rtol, v.dtype, remedy)
    return w, v


def _check_shapes(given: dict[str, Any]) -> tuple[int, int]:
    shape = given["A"].shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"A must be square, not of shape {shape}")
    if "M" in given and given["M"].shape != shape:
        raise ValueError(f"M must have the shape of A, {shape}, not {given['M'].shape}")
    return shape


def _as_sparse(x: Any, name: str) -> Any:
    if is_sparse(x):
        return x
    return asarray(x) if is_dask(x) else as_library_matrix(backend_of(x), compressed(x, name), None)


def _as_dense(x: Any) -> Array:
    return x.toarray() if is_sparse(x) else x


def _solve(
    communicator: Communicator,
    operators: list[Operator],
    check_mass: Callable[[Blocks], Exception | None],
    precondition: Callable[[Array], Array] | None,
    options: _Options,
    task: Task,
) -> tuple[Array, Array, Verdict]:
    """`operators` has A, and then M if there is one."""
    a, mass = *operators[:1], next(iter(operators[1:]), None)
    blocks = Blocks(a.backend, communicator, a.dtype)
    surveys = [Survey.of(blocks, operator) for operator in operators]
    for name, operator, survey in zip("AM", operators, surveys, strict=False):
        if asymmetry(blocks, operator) > max(options.rtol, 100 * blocks.eps) * survey.norm:
            advice = "store both of its triangles, or use mg.sparse.svds or mg.eig"
            raise failure(a.backend, ValueError(f"{name} is not Hermitian; {advice}"))
    if mass and (error := check_mass(blocks)):
        raise failure(a.backend, error)
    iteration = for_eigenpairs(blocks, a, surveys[0], options.wanted, options.rtol, mass)
    iteration.precondition = precondition
    verdict = Verdict.after(iteration, options.maxiter, task)
    values, x = eigenpairs_of(iteration)
    return in_range(a.backend, values, "an eigenvalue"), x, verdict


def _of_dense(matrices: list[Array], options: _Options) -> tuple[list[Array], Verdict]:
    context, n, k = Context.of(*matrices, block=None), len(matrices[0]), options.wanted.k
    cost = cost_in_place(context, (n, n), options.wanted)
    cost = cost._replace(matrices=cost.matrices + (len(matrices) - 1) / 2)
    results = [Result((k,), np.finfo(context.dtype).dtype), Result((n, k))]
    returned = context.run(
        "eigsh", partial(_on_tiles, options), *matrices, cost=cost, results=results
    )
    return returned.arrays, returned.note


def _on_tiles(options: _Options, grid: Grid, *matrices: Tiled) -> Output:
    operators = [TileOperator(grid, *named) for named in zip(matrices, "AM", strict=False)]

    def check_mass(blocks: Blocks) -> None:
        mass_factor(grid, matrices[1])

    task = partial(grid.task, "eigsh", "iterate")
    values, x, verdict = _solve(grid.world, [*operators], check_mass, None, options, task)
    return Output([values, operators[0].right.as_matrix(x)], verdict)


def _of_sparse(
    matrices: list[Any], preconditioner: Preconditioner | None, options: _Options
) -> tuple[list[Array], Verdict]:
    operands = [*matrices, *source_of(preconditioner, matrices[0].shape)]
    executor, dtype = executor_for(*operands), common_dtype(*operands)
    n, k = matrices[0].shape[0], options.wanted.k

    def build(plan: Plan) -> tuple[list[Array], Verdict]:
        a = one_block_each(plan, placed(plan, executor, matrices[0]))
        homes, factors = a.homes(plan), [None] * len(a.blocks)
        if preconditioner:
            factors = preconditioner._for(plan, executor, a.edges, homes)[1]
        masses = [
            aligned(plan, executor, placed(plan, executor, m, "M"), a.edges, homes)
            for m in matrices[1:]
        ]
        a.reserve(plan, options.wanted.vectors(options.wanted.block(TUNING), n) * dtype.itemsize)
        each = [factors, *(part for m in (a, *masses) for part in looping.parts_of(plan, m))]
        results = [(((k,),), np.finfo(dtype).dtype), (moving.chunks_of((n, k), a.edges), dtype)]
        function = partial(_on_rows, options, a.edges, dtype)
        return looping.run_ranks(plan, executor, homes, function, each, results)

    return executor.run("eigsh", build)


def _on_rows(
    options: _Options,
    edges: Edges,
    dtype: DType,
    backend: Backend,
    communicator: Communicator,
    factors: Factors | None,
    *parts: Any,
) -> looping.Outcome:
    counter = Counting(backend)
    operators = [
        CsrOperator(counter, communicator, parts[i : i + 3], (edges, edges), dtype, name)
        for i, name in zip(range(0, len(parts), 3), "AM", strict=False)
    ]
    if factors and not all(communicator.allgather_objects(factors.are_definite())):
        advice = "make it from A plus a multiple of M or of the identity, or leave it out"
        raise failure(backend, ValueError(f"the preconditioner is not positive definite; {advice}"))

    def precondition(r: Array) -> Array:
        assert factors
        half = operators[0].scale ** -0.5  # The factors belong to the unscaled matrix.
        factors.solve(backend, r * half, out := backend.xp.empty_like(r))
        return out * half

    check_mass = partial(reason_to_refuse, operators[-1], edges[communicator.rank])
    values, x, verdict = _solve(
        communicator, [*operators], check_mass, precondition if factors else None, options,
        reporting(counter, communicator),
    )  # fmt: skip
    return looping.Outcome([backend.asarray(values), x], verdict, counter.flops)
