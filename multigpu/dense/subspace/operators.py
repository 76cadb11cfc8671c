"""What the iteration needs of a matrix, be it dense or sparse.

A block of vectors is shared among the ranks by rows, and a rank's rows are a row-major array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.backend.sparse_protocol import Step


class Side(NamedTuple):
    """The length of a vector, and how many of its rows this rank owns."""

    size: int
    height: int


class Recurrence(NamedTuple):
    """From y[0] = 0 and y[1] = r, y[j + 1] = 2 (A - centre) / radius y[j] - y[j - 1] + r w[j]."""

    centre: float
    radius: float
    weights: Array
    """On the host, a row w[j] for each step, with a weight for each column of r."""

    def steps(self, backend: Backend, r: Array) -> list[Step]:
        """`r` may have further columns, of zeros."""
        weights = np.zeros((len(self.weights), r.shape[1]), r.dtype)
        weights[:, : self.weights.shape[1]] = self.weights
        scale, own = float(2 / self.radius), float(-2 * self.centre / self.radius)
        return [Step(scale, own, -1, r, weights=row) for row in backend.asarray(weights)]


class Tuning(NamedTuple):
    """What products with a matrix cost, beside the work on the basis."""

    grain: int
    """A product with this many vectors takes hardly longer than with one."""
    gain: float
    """The logarithm of the factor by which a filter should improve the slowest vector."""


class Operator(ABC):
    backend: Backend
    dtype: DType
    rows: Side
    columns: Side
    tuning: Tuning
    scale = 1.0
    """It is the caller's matrix times this power of two, which keeps squares in range."""

    @abstractmethod
    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        """Return A x or A^H x, as a new C-contiguous array."""

    def diagonal(self) -> Array | None:
        """Return this rank's part of a square matrix's diagonal, if that is at hand."""
        return None

    def filter_dtype(self, centre: float, radius: float) -> DType:
        """Return the dtype in which a recurrence with this centre and radius would run."""
        return self.dtype

    def filtered(self, r: Array, recurrence: Recurrence) -> Array:
        """Return the last term of the recurrence, and leave `r` as it is."""
        older, y = self.backend.xp.zeros_like(r), r.copy()
        for step in recurrence.steps(self.backend, r):
            step.finish(self.multiply(y), y, older)
            older, y = y, older
        return y


class Adjoint(Operator):
    def __init__(self, a: Operator) -> None:
        self.backend, self.dtype, self.tuning, self._a = a.backend, a.dtype, a.tuning, a
        self.rows, self.columns = a.columns, a.rows

    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        return self._a.multiply(x, adjoint=not adjoint)


class Gram(Operator):
    """A^H A."""

    def __init__(self, a: Operator) -> None:
        self.backend, self.dtype, self.tuning, self._a = a.backend, a.dtype, a.tuning, a
        self.rows = self.columns = a.columns

    def multiply(self, x: Array, *, adjoint: bool = False) -> Array:
        return self._a.multiply(self._a.multiply(x), adjoint=True)
