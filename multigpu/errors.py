"""The errors and the warning that the public functions raise."""

from __future__ import annotations

import copy
from types import TracebackType
from typing import TypeVar

import numpy as np
from scipy.linalg import LinAlgWarning

Value = TypeVar("Value")

_LIBRARIES = {"multigpu", "dask", "distributed", "tornado", "IPython"}

LOST_DATA = (
    "data that this needs is no longer on the workers, and cannot be recomputed; "
    "send it again with mg.asarray"
)


class MultiGPUError(Exception):
    """Base of this package's errors."""

    def _render_traceback_(self) -> list[str]:
        """Have IPython show only the caller's own frames, unless its mode is ``%xmode Verbose``."""
        from IPython import get_ipython

        formatter = get_ipython().InteractiveTB
        if formatter.mode == "Verbose":
            return formatter.structured_traceback(type(self), self, self.__traceback__)
        own, alone = _callers_frames(self.__traceback__), copy.copy(self)
        alone.__cause__ = None  # Its frames would be shown too.
        return formatter.structured_traceback(type(self), alone, own, tb_offset=0)


def _callers_frames(entry: TracebackType | None) -> TracebackType | None:
    if entry is None:
        return None
    rest, frame = _callers_frames(entry.tb_next), entry.tb_frame
    if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return rest
    return TracebackType(rest, frame, entry.tb_lasti, entry.tb_lineno)


class _PivotError(MultiGPUError, np.linalg.LinAlgError):
    """A factorization that broke down at pivot `index` of the matrix at `batch_index`."""

    def __init__(self, index: int, batch_index: tuple[int, ...] = ()) -> None:
        self.index = int(index)
        self.batch_index = tuple(int(i) for i in batch_index)
        super().__init__(self.index, self.batch_index)


class NotPositiveDefiniteError(_PivotError):
    """The matrix has no Cholesky factor.

    `index` is the first pivot that is not positive, counted from 0 in the whole matrix.
    `batch_index` is the matrix's place in its stack, and empty outside one.
    """

    def __str__(self) -> str:
        where = f" of matrix {self.batch_index}" if self.batch_index else ""
        return (
            f"the leading minor ending at row {self.index}{where} is not positive definite; "
            "use mg.LDL or mg.LU, or add to the diagonal"
        )


class IndefiniteMassError(NotPositiveDefiniteError):
    """Callers know it as a `NotPositiveDefiniteError`."""

    def __str__(self) -> str:
        where = f" of problem {self.batch_index}" if self.batch_index else ""
        return (
            f"the second matrix{where} (b or M) is not positive definite, as shows at row "
            f"{self.index}; if the first one is, exchange the two and invert the eigenvalues"
        )


class SingularMatrixError(_PivotError):
    """The system has no unique solution.

    `index` is the first pivot that vanishes, counted from 0 in the whole matrix.
    `batch_index` is the system's place in its batch, and empty outside one.
    """

    def __str__(self) -> str:
        where = f"system {self.batch_index}" if self.batch_index else "the matrix"
        return (
            f"{where} is singular: pivot {self.index} vanishes; "
            "remove the dependent equations, or add to the diagonal"
        )


class ConvergenceError(MultiGPUError, np.linalg.LinAlgError):
    """An iteration did not reach its accuracy. `result` is its last iterate, if it has one."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class OutOfMemoryError(MultiGPUError, MemoryError):
    """The work needs `needed` bytes on a device that has `free`."""

    def __init__(self, needed: int, free: int, where: str = "the device") -> None:
        self.needed, self.free = int(needed), int(free)
        self._where = where
        super().__init__(self.needed, self.free, where)

    def __str__(self) -> str:
        return (
            f"{self.needed:,} bytes are needed on {self._where} and {self.free:,} are free; "
            "close factors and delete arrays that you no longer need, or use more GPUs, "
            "smaller chunks or float32"
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.args


class WorkerLostError(MultiGPUError, RuntimeError):
    """A worker died or stalled, and its work could not be recovered."""


class CancelledError(MultiGPUError):
    """The Cancel button of `monitor` stopped the work, and its memory has been freed."""


class FormatError(MultiGPUError, ValueError):
    """A file does not hold what its format requires."""


class NotFiniteError(MultiGPUError, ValueError):
    """An operand holds NaN or infinity. Callers know it as a `ValueError`."""


class OutOfRangeError(MultiGPUError, np.linalg.LinAlgError):
    """A number does not fit its dtype. Callers know it as a `LinAlgError`."""


class IllConditionedWarning(LinAlgWarning):
    """The matrix is singular to working precision, so the solution may have no correct digit."""


def out_of_range(batch_index: tuple[int, ...] = ()) -> np.linalg.LinAlgError:
    which = f"matrix {batch_index}" if batch_index else "the matrix"
    return OutOfRangeError(
        f"a pivot of {which} overflows or underflows; scale the matrix, or use a wider dtype"
    )


def overflow(what: str, dtype: object) -> np.linalg.LinAlgError:
    return OutOfRangeError(f"{what} overflows {dtype}; scale the operands, or use a wider dtype")


def determinant_overflow(batch_index: tuple[int, ...], dtype: object) -> np.linalg.LinAlgError:
    which = f" of matrix {batch_index}" if batch_index else ""
    return OutOfRangeError(f"the determinant{which} overflows {dtype}; use mg.slogdet")


def not_finite(name: str, value: object, row: object, column: object) -> ValueError:
    return NotFiniteError(
        f"{name} holds {value} at row {row}, column {column}; replace NaN and infinity with numbers"
    )


def not_converged(what: str) -> ConvergenceError:
    return ConvergenceError(f"{what} did not converge; scale the matrix, or use a wider dtype")


def agreed(error: Exception) -> Exception:
    """Mark an error that every rank raises at the same point, so that none is left waiting."""
    vars(error)["_agreed"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    return "_agreed" in vars(error)


def unless_closed(value: Value | None) -> Value:
    if value is None:
        raise ValueError("this factor has been closed; factor the matrix again")
    return value
