"""Preconditioners for the Krylov solvers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.partition import Edges
from multigpu.sparse.matrix.placing import aligned, executor_for, is_at, placed
from multigpu.sparse.matrix.shapes import sides
from multigpu.sparse.preconditioners import incomplete
from multigpu.sparse.preconditioners.incomplete import Factors
from multigpu.sparse.preconditioners.prepared import Made, Prepared, check_solution


class Preconditioner(Prepared):
    """An approximation M of a matrix, made by `ilu0`, `ic0` or `jacobi`."""

    def __init__(self, *arguments: object) -> None:
        raise TypeError("make a preconditioner with mg.sparse.ilu0, ic0 or jacobi")

    _recipe: tuple[Any, ...]

    @property
    def shift(self) -> float:
        """The largest shift that `ic0` used in any block; 0 for the other kinds."""
        a, parts = self._matrix, self._made["own"][1]

        def build(plan: Plan) -> float:
            held = zip(parts, a.homes(plan), strict=True)
            shifts = [plan.call(_shift, part, on=worker, movable=True) for part, worker in held]
            return max(plan.fetch(plan.finish(shifts)))

        return a.executor.run("shift", build)

    def _for(self, plan: Plan, executor: Executor, edges: Edges, workers: Sequence[str]) -> Made:
        """Return the factors for these row blocks, which are made anew if none so far match."""
        source = self._matrix
        for like, parts in self._made.values():
            if is_at(like, executor) and like.edges == edges:
                return like, parts
        like = aligned(plan, executor, source, edges, workers[: len(edges) - 1])
        self._made["other"] = made = like, plan.stage(like.each(plan, *self._recipe))
        return made

    def solve(self, r: Any) -> Array:
        """Solve M z = r, for `r` of shape (n,) or (n, k)."""
        r = sides(self.shape, r, "r")
        executor, dtype = executor_for(self._matrix, r), common_dtype(self, r)

        def build(plan: Plan) -> Array:
            a, parts = self._for(plan, executor, self._matrix.edges, plan.workers)
            homes = a.homes(plan)
            rows = moving.deal(plan, r, a.edges, homes)
            handles = [
                plan.call(_apply, part, own, first, dtype, on=worker, movable=True)
                for part, own, first, worker in zip(parts, rows, a.edges, homes, strict=False)
            ]
            return moving.result(plan, executor, handles, moving.chunks_of(r.shape, a.edges), dtype)

        return executor.run("precondition", build)


def source_of(preconditioner: object, shape: tuple[int, ...]) -> list[Any]:
    """Check a solver's optional preconditioner, and list the matrix that it was made from."""
    if preconditioner is None:
        return []
    if not isinstance(preconditioner, Preconditioner):
        raise TypeError(
            "preconditioner must come from mg.sparse.ic0, ilu0 or jacobi, "
            f"not be a {type(preconditioner).__name__}"
        )
    if preconditioner.shape != shape:
        raise ValueError(f"the preconditioner's shape is {preconditioner.shape}, and A's {shape}")
    return [preconditioner._matrix]


@named("shift")
def _shift(backend: Backend, factors: Factors) -> float:
    return factors.shift


@named("apply")
def _apply(
    backend: Backend, factors: Factors, rows: moving.Rows, first: int, dtype: DType
) -> Array:
    r = moving.contiguous(backend, rows, dtype)
    factors.solve(backend, r, z := backend.xp.empty_like(r))
    check_solution(z, r, "r", first)
    return z


def _make(
    operation: str, factor: Callable[..., Factors], A: Any, *options: object
) -> Preconditioner:
    matrix = square(A, "A")
    executor, made = executor_for(matrix), object.__new__(Preconditioner)
    made._recipe = factor, *options

    def build(plan: Plan) -> None:
        a = placed(plan, executor, matrix)
        Prepared.__init__(made, a)
        made._made["own"] = a, plan.stage(a.each(plan, *made._recipe))

    executor.run(operation, build)
    return made


def _is_size(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def jacobi(A: Any) -> Preconditioner:
    """The diagonal of `A`, as a preconditioner.

    A zero on the diagonal raises `SingularMatrixError`, whose `index` is its row.
    """
    return _make("jacobi", incomplete.jacobi, A)


def ilu0(A: Any, *, boost: float | None = None) -> Preconditioner:
    """Incomplete LU without fill or pivoting, of each worker's diagonal block of `A`.

    Parameters
    ----------
    boost
        A pivot whose modulus is at most this is replaced by it.

    Raises
    ------
    SingularMatrixError
        At a zero pivot. Its `index` is the row.
    """
    if boost is not None and not _is_size(boost):
        raise ValueError(f"boost must be None or a number that is not negative, not {boost!r}")
    return _make("ilu0", incomplete.ilu0, A, float(boost) if boost else None)


def ic0(A: Any, *, shift: float | Literal["auto"] | None = "auto") -> Preconditioner:
    """Incomplete Cholesky without fill, of each worker's diagonal block of a Hermitian `A`.

    It reads the lower triangle only.

    Parameters
    ----------
    shift
        Factor ``A + shift * diag(A)``. With "auto", each block tries 0, then 0.001, and doubles
        that until it succeeds. None means 0.

    Raises
    ------
    NotPositiveDefiniteError
        At a pivot that is not positive. Its `index` is the row.
    """
    if isinstance(shift, str) and shift == "auto":
        return _make("ic0", incomplete.ic0, A, None)
    if shift is not None and not _is_size(shift):
        raise ValueError(f"shift must be 'auto' or a number that is not negative, not {shift!r}")
    return _make("ic0", incomplete.ic0, A, float(shift or 0))
