"""What the public factor classes share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from multigpu.backend.protocol import Array, DType, Trans
from multigpu.batched.probes import warn_if_ill_conditioned
from multigpu.dense.checks import check_sides
from multigpu.dense.context import Context, Kept, Result, Returned, by_columns
from multigpu.dense.cost import Cost
from multigpu.dense.factorizations.triangles import Triangles
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Tiled
from multigpu.dense.run import Output
from multigpu.runtime.data.operands import as_operand
from multigpu.runtime.monitoring.formatting import Described, Facts, holdings, timing
from multigpu.runtime.monitoring.telemetry import flops_in


class Factor(Described):
    _kept: Kept

    def _make(
        self,
        context: Context,
        operation: str,
        function: Callable[..., Output],
        *operands: Array,
        cost: Cost,
    ) -> Self:
        """Run a function that keeps the factor, and whose note summarizes it."""
        start = time.perf_counter()
        _, self._summary, kept = context.run(operation, function, *operands, cost=cost, keep=True)
        assert kept
        self._kept, self._shape, self._flops = kept, cost.shape, cost.flops
        self._seconds = time.perf_counter() - start
        self._least_rcond = float(np.finfo(kept.dtype).eps)
        self._rcond: float | None = None
        return self

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The dtype of the factor."""
        return self._kept.dtype

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of the grid of workers that holds the factor."""
        return self._kept.placement.grid

    def close(self) -> None:
        """Free the factor's memory. Arrays already taken from it stay valid."""
        self._kept.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        operation: str,
        function: Callable[..., Output],
        *operands: Array,
        results: Sequence[tuple[int, ...]] = (),
        matrices: float = 0,
        flops: float = 0,
    ) -> Returned:
        """Call ``function(grid, factor, *operands)`` on the factor's ranks."""
        cost, wanted = Cost(self.shape, matrices, flops), list(map(Result, results))
        return self._kept.using(*operands).run(
            operation, function, *operands, cost=cost, results=wanted
        )

    def _solve(self, b: Any, trans: Trans = "N") -> Array:
        b = as_operand(b, "b")
        check_sides(self.shape, b)
        return by_columns(
            partial(self._checked, solution, trans), b, self.shape[0], self._kept.context
        )

    def _inverse(self) -> Array:
        self._require_square("an inverse")
        return self._checked(solution, "N")

    def _checked(self, function: Callable[..., Output], trans: Trans, *b: Array) -> Array:
        """Solve for a vector or a matrix, or else the identity. The first solve probes too."""
        (m, n), least = self.shape, self._least_rcond if self._rcond is None else None
        shape = (n, *b[0].shape[1:]) if b else (n, n)
        flops = 2 * m * int(np.prod(shape))
        (x,), rcond, _ = self._run(
            "solve", partial(function, trans, least), *b, results=[shape], flops=flops
        )
        self._rcond = rcond if self._rcond is None else self._rcond
        if self._rcond is not None:
            warn_if_ill_conditioned(self._rcond, self._least_rcond)
        return x

    def _require_square(self, wanted: str) -> None:
        self._kept.states()
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"{wanted} needs a square matrix, not shape {self.shape}")

    def _held(self) -> dict[str, int]:
        return self._kept.held()

    def _facts(self) -> Facts:
        rows = {"shape": str(self.shape), "dtype": str(self.dtype)}
        rows |= {"state": "closed"} if self._kept.closed else holdings(self._held())
        flops = flops_in(self.dtype, self._flops)
        return Facts(f"multigpu.{type(self).__name__}", rows | timing(self._seconds, flops))


def cubic_flops(shape: tuple[int, ...], of_square: float) -> float:
    """Count the flops of a factorization that takes `of_square` times n^3 on a square matrix."""
    k, longer = sorted(shape[-2:])
    return of_square * k**2 * (3 * longer - k) / 2


def keeping(factor: Callable[..., Any], grid: Grid, *operands: Any) -> Output:
    state = factor(grid, *operands)
    return Output(note=state.summary, keep=state)


def solution(
    trans: Trans, least_rcond: float | None, grid: Grid, factor: Triangles, b: Tiled | None = None
) -> Output:
    x, rcond = factor.solve(b, grid.dtype, trans, least_rcond)
    return Output([x], rcond, finite="the inverse" if b is None else "the solution")
