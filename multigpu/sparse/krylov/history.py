"""A solve's residuals so far, and whether it should go on."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from multigpu.backend.sparse_protocol import Ratio
from multigpu.runtime.monitoring.telemetry import Curve
from multigpu.sparse.krylov.space import Space

_STEPS_AHEAD = {"cpu": 1, "cuda": 8}
"""How many iterations the host queues before it waits for the device's residuals."""
_CURVE_SECONDS = 0.2


class History:
    def __init__(self, space: Space, norm: float, rtol: float, maxiter: int) -> None:
        self._space, self._norm, self._rtol, self._maxiter = space, norm, rtol, maxiter
        self.enough, self.ahead = norm * rtol, _STEPS_AHEAD[space.backend.name]
        self.residuals: list[float] = []
        """The residual's norm relative to b's, before the first iteration, and after each."""
        self._unread, self._drawn = 0, -math.inf

    @property
    def iterations(self) -> int:
        return len(self.residuals) - 1

    @property
    def left(self) -> int:
        return self._maxiter - self.iterations

    def extend(self, norms: Iterable[float], *, last: bool = False) -> None:
        self.residuals += [norm / self._norm for norm in norms]
        due = last or time.monotonic() - self._drawn > _CURVE_SECONDS
        self._space.report(self._curve() if due else None)

    def _curve(self) -> Curve:
        self._drawn = time.monotonic()
        return Curve.of(self.residuals, self._rtol)

    def goes_on(self, squared_norm: Ratio) -> bool:
        """End an iteration, and return whether to queue another.

        Iterations that are queued after the device has halted change nothing.
        """
        vectors = self._space.vectors
        vectors.record(squared_norm.over[0], self.enough * self.enough)
        self._unread += 1
        if self._unread < min(self.ahead, self.left):
            return True
        (squares, halted), self._unread = vectors.read(), 0
        self.extend(map(math.sqrt, squares))
        return not halted and self.left > 0
