"""What the public factor classes share."""

from __future__ import annotations

from typing import Generic, Protocol, Self, TypeVar

from multigpu.backend.protocol import DType


class Kept(Protocol):
    """A factorization that holds memory."""

    dtype: DType

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def closed(self) -> bool: ...

    def close(self) -> None: ...


Held = TypeVar("Held", bound=Kept)
Value = TypeVar("Value")


def unless_closed(value: Value | None) -> Value:
    if value is None:
        raise ValueError("this factor has been closed; factor the matrix again")
    return value


class Factor(Generic[Held]):
    _stored: Held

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

    def __repr__(self) -> str:
        state = ", closed" if self._stored.closed else ""
        return f"<multigpu.{type(self).__name__}: shape {self.shape}, {self.dtype}{state}>"
