"""Sparse triangular systems, by substitution from block to block."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType, Trans
from multigpu.backend.reducing import first_true
from multigpu.backend.sparse_protocol import Csr
from multigpu.errors import SingularMatrixError
from multigpu.runtime.data.operands import check_choice, common_dtype
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.telemetry import Work, flops_in, named
from multigpu.sparse.matrix import algebra, csr, moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.block import Block, Box
from multigpu.sparse.matrix.distributed_csr import DistributedCsr
from multigpu.sparse.matrix.labels import label_rows
from multigpu.sparse.matrix.placing import executor_for, placed
from multigpu.sparse.matrix.shapes import sides
from multigpu.sparse.matrix.values import in_pattern_of
from multigpu.sparse.preconditioners.prepared import Made, Prepared, Triangle, check_solution


@dataclass
class _Rows(DevicePayload):
    """A block's own triangle, and its entries in the columns of the blocks before it."""

    triangle: Triangle
    coupling: Csr
    first: int

    def arrays(self) -> Iterable[Array]:
        return *self.triangle.arrays(), *self.coupling[:3]


class TriangularSolver(Prepared):
    """A sparse triangular matrix, analysed once for many solves.

    Parameters
    ----------
    T : sparse (n, n)
        Only the triangle that `lower` names is read.
    unit_diagonal
        Take the diagonal to be ones, whatever is stored there.

    Raises
    ------
    SingularMatrixError
        If an entry of the diagonal is zero or missing. Its `index` is the first such row.

    Examples
    --------
    >>> import multigpu as mg, scipy.sparse
    >>> t = mg.sparse.TriangularSolver(scipy.sparse.csr_array([[2, 0], [1, 4]]))
    >>> t.solve([2, 9]), t.levels
    (array([1., 2.]), array([0, 1]))
    """

    def __init__(self, T: Any, *, lower: bool = True, unit_diagonal: bool = False) -> None:
        matrix, self._lower, self._unit = square(T, "T"), bool(lower), bool(unit_diagonal)
        self._levels: Array = None
        executor = executor_for(matrix)

        def build(plan: Plan) -> None:
            whole = placed(plan, executor, matrix, "T")
            a = algebra.triangle(plan, executor, whole, lower=self._lower, strict=self._unit)
            Prepared.__init__(self, a)
            self._prepare(plan, executor, "N")

        executor.run("TriangularSolver", build)

    def _prepare(self, plan: Plan, executor: Executor, trans: Trans) -> Made:
        if (key := (executor.backend or executor, trans)) not in self._made:
            self._made[key] = self._analysed(plan, placed(plan, executor, self._matrix), trans)
        return self._made[key]

    def _analysed(
        self, plan: Plan, a: DistributedCsr, trans: Trans, earlier: Made | None = None
    ) -> Made:
        a = a if trans == "N" else algebra.transposed(plan, a, conj=trans == "C")
        before = earlier[1] if earlier and earlier[0].edges == a.edges else None
        lower = self._lower == (trans == "N")
        return a, plan.stage(a.each(plan, _analyse, lower, self._unit, before))

    def update(self, T: Any) -> None:
        """Take a matrix whose triangle has new values in the same pattern, and keep the analysis.

        Another pattern raises `ValueError`. After any error the solver is as it was.
        """
        old, matrix = self._matrix, square(T, "T")
        executor = old.executor

        def build(plan: Plan) -> None:
            whole = placed(plan, executor, matrix, "T")
            a = algebra.triangle(plan, executor, whole, lower=self._lower, strict=self._unit)
            a = in_pattern_of(plan, old, a, "T")
            here = [key for key in self._made if key[0] == (executor.backend or executor)]
            made = {key: self._analysed(plan, a, key[1], self._made[key]) for key in here}
            Prepared.__init__(self, a)
            self._made = made

        executor.run("update", build)

    @property
    def levels(self) -> Array:
        """Each row's level: 0 if it needs no other row, else one more than the highest it needs."""
        a = self._matrix
        if self._levels is None:
            self._levels = a.executor.run(
                "levels", lambda plan: label_rows(plan, a, lower=self._lower, colour=False)
            )
        return self._levels.copy()

    def solve(self, b: Any, *, trans: Trans = "N") -> Array:
        """Solve T x = b, or with T's transpose ("T") or conjugate transpose ("C").

        `b` is (n,) or (n, k). Each transpose is made and analysed at its first use.
        """
        check_choice("trans", trans, ("N", "T", "C"))
        b = sides(self.shape, b, "b")
        executor, dtype = executor_for(self._matrix, b), common_dtype(self, b)
        form: Trans = "T" if trans == "C" and self.dtype.kind != "c" else trans

        def build(plan: Plan) -> Array:
            a, parts = self._prepare(plan, executor, form)
            homes = a.homes(plan)
            rows, x = moving.deal(plan, b, a.edges, homes), [None] * len(homes)
            for rank in range(len(homes))[:: 1 if self._lower == (trans == "N") else -1]:
                arguments = parts[rank], rows[rank], moving.needed(plan, a, x, rank), dtype
                flops = flops_in(dtype, 2 * a.tallies[rank].nnz * b.size // max(len(b), 1))
                on, work = homes[rank], Work(flops=flops)
                x[rank] = plan.call(_substitute, *arguments, on=on, work=work, movable=True)
            chunks = moving.chunks_of(b.shape, a.edges)
            return moving.result(plan, executor, moving.unboxed(plan, x, homes), chunks, dtype)

        return executor.run("triangular_solve", build)


@named("analyse")
def _analyse(
    backend: Backend, block: Block, lower: bool, unit: bool, earlier: _Rows | None
) -> _Rows:
    block.check_finite("T")
    own, coupling = block.split()
    if unit:
        own = backend.sparse.add(own, csr.identity(backend.xp, own.height, 1, own.dtype))
    elif (row := first_true(csr.diagonal(own) == 0)) is not None:
        raise SingularMatrixError(block.rows[row])
    ghosts = coupling.indices - (0 if lower else own.width)
    coupling = coupling._replace(indices=ghosts, width=len(block.ghosts))
    triangle = Triangle(own, lower).analyse(backend, earlier.triangle if earlier else None)
    return _Rows(triangle, coupling, block.rows.start)


@named("substitute")
def _substitute(
    backend: Backend, part: _Rows, rows: moving.Rows, known: list[Box], dtype: DType
) -> Box:
    b = rest = moving.contiguous(backend, rows, dtype)
    x = backend.xp.empty_like(b)
    if known:
        # T[i, i] x[i] = b[i] - T[i, others] x[others]
        backend.sparse.product(part.coupling.astype(dtype))(moving.extended(backend, known), x)
        with np.errstate(all="ignore"):
            rest = b - x
    part.triangle.solve(backend, rest, x)
    check_solution(x, b, "b", part.first)
    return Box(x)
