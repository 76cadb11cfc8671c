"""Running the iteration to the caller's tolerance, and explaining why it fell short."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from multigpu.backend.counting import Counting
from multigpu.backend.protocol import Array, Backend, DType
from multigpu.dense.subspace.davidson import Davidson
from multigpu.errors import ConvergenceError, agreed, overflow
from multigpu.runtime.comm.communicator import Communicator

Task = Callable[[int], AbstractContextManager[None]]
"""It shows one step in the progress."""
_WIDEST = 512
"""A cluster of more eigenvalues than this takes very many steps, unless k is as large."""


class Verdict(NamedTuple):
    converged: bool
    steps: int
    residual: float

    @classmethod
    def after(cls, iteration: Davidson, maxiter: int, task: Task) -> Verdict:
        iteration.widest = max(_WIDEST, 4 * iteration.wanted.k)
        while iteration.goes_on and len(iteration.residuals) < maxiter:
            with task(len(iteration.residuals)):
                iteration.step()
        converged = iteration.has_converged()
        return cls(converged, len(iteration.residuals), iteration.solution().residual)

    def check(self, name: str, result: object, rtol: float, dtype: DType, remedy: str) -> None:
        """`remedy` is what to do unless rounding is the cause."""
        if self.converged:
            return
        missed = f"at a relative residual of {self.residual:.2e}, above rtol={rtol:g}"
        if self.residual <= rtol:
            missed, remedy = "with vectors that are not orthonormal", "use a wider dtype"
        elif self.residual < 1000 * np.finfo(dtype).eps:
            wider = ", or use double precision" * (dtype.char in "fF")
            remedy = f"{dtype} allows no less here, so raise rtol{wider}"
        message = f"{name} stopped after {self.steps} iterations {missed}; {remedy}"
        raise ConvergenceError(message, result)


def reporting(counter: Counting, communicator: Communicator) -> Task:
    """Return the task of a sparse run, which credits the flops since the last one."""
    reported = 0.0

    @contextmanager
    def task(step: int) -> Iterator[None]:
        nonlocal reported
        yield
        communicator.progress.report(counter.flops - reported)
        reported = counter.flops

    return task


def failure(backend: Backend, error: Exception) -> Exception:
    """Prepare an error that every rank is about to raise."""
    backend.synchronize()
    return agreed(error)


def in_range(backend: Backend, values: Array, what: str) -> Array:
    if not np.isfinite(values).all():
        raise failure(backend, overflow(what, values.dtype))
    return values
