"""A = L D op(L), with whole blocks on the diagonal of D, and pivoting only inside them.

op is the transpose or the conjugate transpose. A factored column holds the LU factors of its block
of D above its part of L. Its `extra` is that block itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, Array, Backend
from multigpu.backend.select import to_host
from multigpu.dense import cholesky
from multigpu.dense.columns import Column, conjugate_in_place, conjugated, copied
from multigpu.dense.measures import Mirror, drop_imaginary_diagonal
from multigpu.dense.schedule import Method
from multigpu.dense.stored import Stored
from multigpu.dense.sweeps import Sweep
from multigpu.errors import SingularMatrixError
from multigpu.runtime.execution.plan import Plan


def _divide(backend: Backend, column: Column, x: Array) -> None:
    """x = D[k]^-1 x"""
    backend.swap_rows(x, column.swaps)
    backend.trsm(column.diagonal, x, lower=True, unit=True)
    backend.trsm(column.diagonal, x, lower=False)


def factor_panel(mirror: Mirror, backend: Backend, column: Column) -> None:
    block = column.extra = copied(backend, column.diagonal, band=LOWER)
    backend.add(column.diagonal.T, out=block, scale=1, band=STRICTLY_UPPER, conjugate=mirror == "C")
    if mirror == "C":
        drop_imaginary_diagonal(backend, (slice(0, len(block)),) * 2, block)
    backend.copy(block, out=column.diagonal)
    column.swaps, zero = backend.getrf(column.diagonal)
    if zero is not None:
        raise SingularMatrixError(column.start + zero)
    # L[k+1:, k] = op(D[k]^-1 op(A[k+1:, k]))
    if column.below.size:
        transposed = (conjugated if mirror == "C" else copied)(backend, column.below.T)
        _divide(backend, column, transposed)
        backend.copy(transposed.T, out=column.below)
        if mirror == "C":
            conjugate_in_place(backend, column.below)


def apply_panel(mirror: Mirror, backend: Backend, panel: Column, column: Column) -> None:
    # A[j:, j] -= L[j:, k] D[k] op(L[j, k])
    top = panel.rows(column.start, column.stop)
    right = backend.empty(top.shape[1], len(top), top.dtype)
    backend.multiply(panel.extra, top, trans_b=mirror, out=right)
    backend.gemm(panel.rows(column.start), right, out=column.rows(column.start))


def method(mirror: Mirror) -> Method:
    return Method(
        "ldl",
        LOWER,
        partial(factor_panel, mirror),
        partial(apply_panel, mirror),
        cholesky.factor_flops,
        cholesky.apply_flops,
        blocked_from=None,
    )


@dataclass(frozen=True)
class _BlockSweep(Sweep):
    """x = D^-1 L^-1 x for "N", and else x = op(L)^-1 x."""

    def apply(self, backend: Backend, column: Column, x: Column) -> None:
        x_k, x_rest = x.rows(column.start, column.stop), x.rows(column.stop)
        if self.trans == "N":
            backend.gemm(column.below, x_k, out=x_rest)
            _divide(backend, column, x_k)
        else:
            backend.gemm(column.below, x_rest, trans_a=self.trans, out=x_k)


def sweeps(mirror: Mirror) -> list[Sweep]:
    return [_BlockSweep(lower=True), _BlockSweep(lower=True, trans=mirror)]


def negative_eigenvalues(factor: Stored) -> int:
    """Of a Hermitian D, and so by Sylvester's law of the matrix."""

    def build(plan: Plan) -> int:
        located = zip(factor.columns, plan.holders(factor.columns), strict=True)
        return sum(plan.fetch(plan.finish([plan.call(_negative, c, on=w) for c, w in located])))

    return factor.executor.run("inertia", build)


def _negative(backend: Backend, column: Column) -> int:
    block = column.extra.T.copy()[None].swapaxes(1, 2)
    return int((to_host(backend.eigh_stack(block, vectors=False)) < 0).sum())
