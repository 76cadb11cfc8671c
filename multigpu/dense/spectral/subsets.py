"""The part of a spectrum that a caller asks for."""

from __future__ import annotations

import operator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array


class ByIndex(NamedTuple):
    """The eigenvalues from `start` up to but not including `stop`, in ascending order."""

    start: int
    stop: int

    def among(self, values: Array) -> ByIndex:
        return self

    def shifted(self, exponent: int) -> ByIndex:
        return self

    @property
    def size(self) -> int:
        return self.stop - self.start


class ByValue(NamedTuple):
    """The eigenvalues above `low`, and at most `high`."""

    low: float
    high: float

    def among(self, values: Array) -> ByIndex:
        """The `values` ascend."""
        return ByIndex(*np.searchsorted(values.astype(np.float64), self, "right").tolist())

    def shifted(self, exponent: int) -> ByValue:
        """Return the same subset for eigenvalues that are raised by 2 to this power."""
        with np.errstate(over="ignore", under="ignore"):
            return ByValue(*np.ldexp(self, exponent).tolist())


Subset = ByIndex | ByValue


def subset_of(shape: tuple[int, ...], by_index: Any, by_value: Any) -> Subset:
    """Check SciPy's two arguments. With neither, the subset is everything."""
    n = shape[-1]
    if by_index is not None and by_value is not None:
        raise ValueError("give subset_by_index or subset_by_value, but not both")
    if by_index is not None:
        ends = _pair(by_index, Integral)
        if not (ends and 0 <= ends[0] <= ends[1] < n):
            raise ValueError(
                f"subset_by_index must be two integers (first, last) with 0 <= first <= last < "
                f"{n}, not {by_index!r}"
            )
        return ByIndex(operator.index(ends[0]), operator.index(ends[1]) + 1)
    if by_value is None:
        return ByIndex(0, n)
    if not ((ends := _pair(by_value, Real)) and ends[0] < ends[1]):
        raise ValueError(
            f"subset_by_value must be two numbers (low, high) with low < high, not {by_value!r}"
        )
    if len(shape) > 2:
        raise ValueError(
            "subset_by_value could give each matrix of a stack another number of eigenvalues; "
            "use subset_by_index, or one matrix at a time"
        )
    return ByValue(*map(float, ends))


def _pair(given: Any, kind: type) -> list[Any] | None:
    ends = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ends, list | tuple | range) or len(ends) != 2:
        return None
    return (
        list(ends) if all(isinstance(x, kind) and not isinstance(x, bool) for x in ends) else None
    )
