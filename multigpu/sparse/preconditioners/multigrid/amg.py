"""The caller's side of algebraic multigrid."""

from __future__ import annotations

from typing import Any, NamedTuple

from multigpu.backend.protocol import Array
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.sparse.matrix import moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.distributed_csr import DistributedCsr
from multigpu.sparse.matrix.shapes import sides
from multigpu.sparse.operators import looping
from multigpu.sparse.operators.operands import parts_of
from multigpu.sparse.preconditioners.multigrid import set_up
from multigpu.sparse.preconditioners.preconditioner import Level, Preconditioner, make

_MOST_VECTORS = 32
_PEAK = 6
"""The set-up takes about so many times the matrix's memory."""


class _Multigrid(NamedTuple):
    near_null: list[Array]
    couples: bool = True

    def make(
        self, plan: Plan, executor: Executor, a: DistributedCsr, earlier: list[Handle]
    ) -> tuple[list[Handle], list[Level]]:
        layout, parts = parts_of(plan, a)
        plan.reserve({w: _PEAK * x.nbytes for w, x in zip(layout.homes, a.tallies, strict=True)})
        vectors = [moving.deal(plan, b, a.edges, layout.homes) for b in self.near_null]
        each = [parts, earlier, *vectors]
        (kept,), sizes = looping.run(plan, executor, layout, a.dtype, set_up.build, each, [None])
        return kept, [Level(*size) for size in sizes]


def amg(A: Any, *, near_null: Any = None) -> Preconditioner:
    """Algebraic multigrid by smoothed aggregation, as a preconditioner.

    It suits elliptic problems, whose iterations then grow neither with the mesh nor with the
    workers. On a matrix that it cannot coarsen, it is only a polynomial smoother.

    Parameters
    ----------
    A : sparse (n, n)
        With both triangles stored. It works best if Hermitian and definite.
    near_null : (n,) or (n, k)
        Vectors that A nearly annihilates away from the boundary, such as the rigid motions in
        elasticity. By default the constant.

    Raises
    ------
    SingularMatrixError
        At a zero on the diagonal. Its `index` is the row.

    Examples
    --------
    >>> import multigpu as mg, numpy as np, scipy.sparse
    >>> line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(60, 60))
    >>> a = scipy.sparse.kronsum(line, line)
    >>> m = mg.sparse.amg(a)
    >>> m.levels[0], mg.sparse.solve(a, np.ones(3600), preconditioner=m).iterations < 15
    (Level(rows=3600, entries=17760), True)
    """
    matrix = square(A, "A")
    vectors = [] if near_null is None else [sides(matrix.shape, near_null, "near_null")]
    for b in vectors:
        if b.ndim == 2 and not 1 <= b.shape[1] <= _MOST_VECTORS:
            raise ValueError(f"near_null must have 1 to {_MOST_VECTORS} columns, not {b.shape[1]}")
        if common_dtype(b).kind == "c" != common_dtype(matrix).kind:
            raise TypeError("near_null is complex and A is real; give its real and imaginary parts")
    # The vectors are needed again at an update, and the caller may change them meanwhile.
    return make("amg", A, _Multigrid([b.copy() for b in vectors]), *vectors)
