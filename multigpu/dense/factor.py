"""What the public factor classes share."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

from multigpu.backend.protocol import DType
from multigpu.runtime.monitoring.formatting import Described, Facts, holdings, timing
from multigpu.runtime.monitoring.telemetry import flops_in


class Kept(Protocol):
    """A factorization that holds memory."""

    dtype: DType

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...

    def held(self) -> dict[str, int]:
        """Its bytes, by place."""


Held = TypeVar("Held", bound=Kept)
Value = TypeVar("Value")


def unless_closed(value: Value | None) -> Value:
    if value is None:
        raise ValueError("this factor has been closed; factor the matrix again")
    return value


class Factor(Described, Generic[Held]):
    def _make(self, factor: Callable[[], Held], square_flops: float) -> None:
        """`square_flops` is the multiple of n^3 that a real square matrix takes."""
        start = time.perf_counter()
        self._stored = factor()
        self._seconds, self._square_flops = time.perf_counter() - start, square_flops

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix."""
        return self._stored.shape

    @property
    def dtype(self) -> DType:
        """The dtype of the factor."""
        return self._stored.dtype

    def close(self) -> None:
        """Free the factor's memory. Arrays already taken from it stay valid."""
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _facts(self) -> Facts:
        (k, longer), rows = sorted(self.shape), {"shape": str(self.shape), "dtype": str(self.dtype)}
        flops = flops_in(self.dtype, self._square_flops * k**2 * (3 * longer - k) / 2)
        rows |= {"state": "closed"} if self._stored.closed else holdings(self._stored.held())
        return Facts(f"multigpu.{type(self).__name__}", rows | timing(self._seconds, flops))
