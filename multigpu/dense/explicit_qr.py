"""QR factorizations whose R is a plain matrix, and the kind whose Q is too, as a saved one's is."""

from __future__ import annotations

from typing import Generic, TypeVar

from multigpu.backend.protocol import UPPER, Array
from multigpu.dense.combination import Term, combine
from multigpu.dense.factor import unless_closed
from multigpu.dense.measures import measure
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.dense.stored import Stored
from multigpu.runtime.data.arrays import finished
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.execution.executor import executor_of

FormOfQ = TypeVar("FormOfQ")


class WithPlainR(Generic[FormOfQ]):
    def __init__(self, on: Setting, shape: tuple[int, int], parts: tuple[FormOfQ, Array]) -> None:
        self.executor, self.dtype, self.shape, self._on = on.executor, on.dtype, shape, on
        self._parts: tuple[FormOfQ, Array] | None = parts

    @property
    def closed(self) -> bool:
        return self._parts is None

    def close(self) -> None:
        self._parts = None

    def triangle(self) -> Stored:
        """R, to solve with."""
        return Stored.as_given(self._on, unless_closed(self._parts)[1], UPPER)


class Explicit(WithPlainR[Array]):
    def __init__(self, on: Setting, q: Array, r: Array) -> None:
        parts = _checked_copy(on, Term(q), "Q"), _checked_copy(on, Term(r, band=UPPER), "R")
        super().__init__(on, (len(q), r.shape[1]), parts)

    def held(self) -> dict[str, int]:
        return self.executor.held(unless_closed(self._parts))

    def q(self) -> Array:
        return unless_closed(self._parts)[0].copy()

    def r(self) -> Array:
        return unless_closed(self._parts)[1].copy()

    def times(self, c: Array, name: str, *, adjoint: bool) -> Array:
        """Q c or Q^H c, for a vector or a matrix."""
        q = unless_closed(self._parts)[0]
        on = self._on._replace(
            executor=executor_of(c, factor=self.executor), dtype=common_dtype(self, c)
        )
        given = _checked_copy(on, Term(c[:, None] if c.ndim == 1 else c), name)
        x = product(on, q, given, ("C" if adjoint else "N", "N"))
        return finished(x[:, 0]) if c.ndim == 1 else x


def _checked_copy(on: Setting, term: Term, name: str) -> Array:
    copy = combine(on, term.array.shape, term)
    measure(on, copy, name)
    return copy
