"""A matrix that is given by its product."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.protocol import DType
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.monitoring.formatting import Described, Facts
from multigpu.sparse.matrix.shapes import given_shape
from multigpu.sparse.operators.whole_vectors import FunctionPart, RowsOf


class Operator(Described):
    """A matrix that only a function knows, made by `operator`."""

    def __init__(self, *arguments: object) -> None:
        raise TypeError("make an operator with mg.sparse.operator")

    _part: FunctionPart
    _shape: tuple[int, int]
    _dtype: DType

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """float32, float64, complex64 or complex128."""
        return self._dtype

    def _facts(self) -> Facts:
        adjoint = "given" if self._part.adjoint else "not given"
        rows = {"shape": str(self.shape), "dtype": str(self.dtype), "adjoint": adjoint}
        return Facts("multigpu.sparse.Operator", rows)


def operator(
    rows: RowsOf, shape: tuple[int, int], *, dtype: Any = float, adjoint: RowsOf | None = None
) -> Operator:
    """A matrix A that is given by its product, for the solvers or as their preconditioner.

    Parameters
    ----------
    rows
        ``rows(x, start, stop)`` returns ``(A @ x)[start:stop]``. It gets a copy of one whole
        vector, as a NumPy array on a CPU and a CuPy array on a GPU, and returns the same kind.
        Each worker calls it for its own rows. An error that it raises reaches the caller.
    adjoint
        The same for the conjugate transpose, which LSMR and `svds` need.

    Examples
    --------
    >>> import multigpu as mg, numpy as np
    >>> def rows(x, start, stop):
    ...     return (3 * x - np.roll(x, 1) - np.roll(x, -1))[start:stop]
    >>> mg.sparse.solve(mg.sparse.operator(rows, (4, 4)), np.ones(4)).x
    array([1., 1., 1., 1.])
    """
    if not callable(rows) or not (adjoint is None or callable(adjoint)):
        raise TypeError("rows, and adjoint if it is given, must be functions of (x, start, stop)")
    if (checked := given_shape(shape)) is None or np.dtype(dtype).kind not in "biufc":
        raise ValueError(f"an operator needs a shape and a dtype of numbers, not {shape}, {dtype}")
    made = object.__new__(Operator)
    made._part, made._shape = FunctionPart(rows, adjoint), checked
    made._dtype = common_dtype(np.empty(0, dtype))
    return made
