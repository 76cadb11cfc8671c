"""The block Davidson iteration for the eigenvalues at the ends of a spectrum.

Each step adds a block of directions to a basis, and takes the best vectors in it. The directions
are the residuals, after a preconditioner or a Chebyshev filter (Zhou and Saad, SIAM J. Matrix
Anal. Appl. 29, 2007). A restart keeps the best vectors and those of the step before, and so loses
little (Stathopoulos, SIAM J. Sci. Comput. 29, 2007). The block is wider than the number of wanted
pairs, so every copy of a repeated eigenvalue is found. A cluster that is wider still stalls the
iteration, and the block is then doubled.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.dense.subspace.chebyshev import Interval, recurrence_for
from multigpu.dense.subspace.projections import Projection, Residuals, Selection, Solution
from multigpu.dense.subspace.wanted import KEPT_BLOCKS, Wanted
from multigpu.runtime.monitoring.telemetry import Curve

_LEAST_STEPS = 3
"""With a loose tolerance, a random vector could pass for an eigenvector."""
_ROUNDING, _NEAR_ROUNDING = 64, 1000
"""A residual of so many epsilons is only rounding error, and of so many, it may be."""
_REBUILDS = 2
_WORST_SKEW = 0.01


class _Pending(NamedTuple):
    """The latest residuals, which of them give directions, and which are still waited for."""

    r: Array
    active: Array
    awaited: Array


class Davidson:
    """Call `step` while `goes_on`, and then take `solution`. All ranks make the same decisions."""

    def __init__(
        self,
        projection: Projection,
        wanted: Wanted,
        rtol: float,
        spectrum: Interval | None = None,
        norm: float = 0,
    ) -> None:
        """With the ends of the `spectrum`, the residuals are filtered.

        `norm` is a lower bound on that of the matrix. Without a mass matrix, the Ritz values
        raise it.
        """
        self.projection, self.wanted, self.spectrum, self.norm = projection, wanted, spectrum, norm
        self.precondition: Callable[[Array], Array] | None = None
        self.inverts = False
        """Whether that is the exact inverse of the matrix, shifted beyond the wanted end."""
        self.condition = 1.0
        """That of the mass matrix."""
        self.widest = 0
        """The block may grow to this width."""
        self.goes_on, self.products = True, 0
        """`products` counts single vectors."""
        self.residuals: list[float] = []
        """The largest relative residual of the wanted pairs, after each step."""
        self._blocks, self.rtol, self._a = projection.blocks, rtol, projection.operator
        self._block = wanted.block(self._a.tuning)
        self._pending: _Pending | None = None
        self._solution: Solution | None = None
        self._window: Array = None
        """Which Ritz vectors are being improved."""
        self._needed: Array = None
        self._previous: Array = None
        self._rebuilds, self._since = 0, 0

    @property
    def values(self) -> Array:
        """The ascending Ritz values of the vectors that are being improved."""
        return self.projection.values[self._window]

    @property
    def _capacity(self) -> int:
        return self.wanted.capacity(self._block, self._a.rows.size)

    def step(self) -> None:
        self.projection.extend(self._expansion() if self._pending else self._beginning())
        self._widen_bounds()
        self._window = self.wanted.ends(self._block, len(self.projection.values))
        residuals, self._solution = self.projection.residuals(self._window), None
        self.products += 2 * len(self._window)
        errors = residuals.norms / (self.norm or 1)
        needed, awaited = self._judge(residuals, errors)
        self._needed, communicator = self._window[needed], self._blocks.communicator
        self.residuals.append(float(errors[needed | awaited].max()))
        curve = None if communicator.rank else Curve.of(self.residuals, self.rtol)
        communicator.progress.report(curve=curve)
        self._decide(_Pending(residuals.vectors, self._worst(errors), awaited))

    def solution(self) -> Solution:
        """Return the wanted pairs as they stand, with their largest relative residual."""
        if self._solution is None:
            found = self.projection.solution(self._needed)
            residual = max(found.residual / (self.norm or 1), self.residuals[-1])
            self._solution = found._replace(residual=residual)
        return self._solution

    def has_converged(self, slack: float = 1) -> bool:
        """Whether the solution is within so many times the tolerance, and is orthonormal."""
        solution = self.solution()
        # A mass matrix's condition enters the inner products themselves.
        rounding = self._blocks.eps * max(_ROUNDING, self._a.rows.size**0.5)
        slack_of_mass = self.projection.mass and max(32, self.condition / 16)
        skew = max(min((slack_of_mass or slack) * rounding, _WORST_SKEW), self.rtol)
        return solution.residual <= slack * self.rtol and solution.skew <= skew

    def _widen_bounds(self) -> None:
        least, most = self.projection.values[[0, -1]]
        if not self.projection.mass:
            self.norm = max(self.norm, self.projection.norm_from(max(-least, most)))
        if self.spectrum:
            (low, high), margin = self.spectrum, (most - least) / 20
            self.spectrum = Interval(
                low if low <= least else least - margin, high if high >= most else most + margin
            )

    def _judge(self, residuals: Residuals, errors: Array) -> tuple[Array, Array]:
        """Return which of the vectors make up the answer, and which it must still wait for."""
        values, wanted = self.values, self.wanted
        candidates = np.zeros(len(values), bool)
        candidates[wanted.ends(wanted.k, len(values))] = True
        if not (wanted.lowest and wanted.highest):
            return candidates, candidates & (errors > self.rtol)
        needed = np.zeros(len(values), bool)
        needed[np.argsort(-abs(values), kind="stable")[: wanted.k]] = True
        # A slower vector at the other end may yet overtake one that has converged.
        rivals = candidates & (abs(values) + 4 * residuals.radii > abs(values[needed]).min())
        return needed, (needed | rivals) & (errors > self.rtol)

    def _worst(self, errors: Array) -> Array:
        """Choose the vectors that have not converged, and as many more as a product takes free."""
        grain, count = self._a.tuning.grain, max(1, int((errors > self.rtol).sum()))
        chosen = np.zeros(len(errors), bool)
        chosen[np.argsort(-errors, kind="stable")[: count + -count % grain]] = True
        return chosen

    def _decide(self, pending: _Pending) -> None:
        """Stop, or expand the basis, or begin again from its best vectors.

        That sheds the rounding errors of all the restarts, and lets the block grow.
        """
        steps, eps = len(self.residuals), self._blocks.eps
        history, done = self.residuals[self._since :], not pending.awaited.any()
        done = done and (steps >= _LEAST_STEPS or self._capacity == self._a.rows.size)
        at_noise = min(history) < _NEAR_ROUNDING * eps and _stalls(history, max(2, steps // 4), 2)
        stalls = at_noise or _stalls(history, max(10, steps // 3), 1.2)
        whole = self.projection.size == self._a.rows.size
        stuck = done or whole or at_noise
        if done and self.has_converged():
            self.goes_on = False
        elif stuck and self._rebuilds < _REBUILDS:
            self._rebuilds, self._since = self._rebuilds + 1, steps
        elif self.inverts and not stuck and _stalls(history, 3, 8):
            # Ritz values cannot tell the better of two vectors in a cluster, but the inverse can.
            self._since = steps
        elif stalls and not whole and min(history) > _ROUNDING * eps and self._can_widen():
            self._block, self._since = 2 * self._block, steps
        elif stuck:
            self.goes_on = False
        else:
            self._pending = pending

    def _can_widen(self) -> bool:
        if 2 * self._block > self.widest:
            return False
        needed = self.projection.bytes_for(self.wanted.vectors(2 * self._block, self._a.rows.size))
        fits = 2 * needed <= self._blocks.backend.memory().free
        return all(self._blocks.communicator.allgather_objects(fits))

    def _beginning(self) -> Array:
        """Empty the basis, and return its best vectors if it had any, and then random ones."""
        projection, side, best = self.projection, self._a.rows, None
        if self.residuals:
            best = projection.vectors(self._window)
            best = self.precondition(best) if self.inverts and self.precondition else best
        projection.begin(self._capacity)
        ends, self._previous = self.wanted.lowest + self.wanted.highest, None
        whole = self._capacity == side.size
        start = self._blocks.random(side.height, side.size if whole else ends * self._block)
        if best is not None:
            start[:, : best.shape[1]] = best
        return start

    def _expansion(self) -> Array:
        """Make room for the next directions, and return them."""
        assert self._pending
        (r, active, awaited), self._pending = self._pending, None
        r, which = r if active.all() else r.take(np.flatnonzero(active), 1), self._window[active]
        if self.precondition:
            r = self.precondition(r)
        elif self.spectrum and awaited.any():
            r = self._filtered(r, which, self.values[awaited], self.spectrum)
        self._make_room(which)
        return r

    def _filtered(self, r: Array, which: Array, slowest: Array, spectrum: Interval) -> Array:
        a, values, wanted = self._a, self.projection.values, self.wanted
        cut = min(KEPT_BLOCKS * self._block, (len(values) - 1) // (wanted.lowest + wanted.highest))
        unwanted = Interval(
            values[cut] if wanted.lowest else spectrum.low,
            values[-1 - cut] if wanted.highest else spectrum.high,
        )
        gain = min(a.tuning.gain, 1 + math.log(self.residuals[-1] / max(self.rtol, 1e-20)))
        recurrence = recurrence_for(a, values[which], slowest, unwanted, spectrum, max(gain, 1))
        while recurrence and (steps := len(recurrence.weights)):
            self.products += steps * len(self._window)
            with np.errstate(all="ignore"):
                y = a.filtered(r, recurrence)
                if (self._blocks.lengths(y) < np.finfo(a.dtype).max ** 0.45).all():
                    return y
            # An eigenvalue lies far beyond the bounds. A lower degree finds it without overflow.
            recurrence = recurrence._replace(weights=recurrence.weights[: steps // 4])
        return r

    def _make_room(self, which: Array) -> None:
        """Restart if the basis is full, and remember the vectors that are about to be improved."""
        blocks, y, previous = self._blocks, self.projection.coefficients, self._previous
        self._previous = y[:, which]
        if len(y) + len(which) > self._capacity:
            kept = self.wanted.ends(KEPT_BLOCKS * self._block, len(y))
            rest = np.setdiff1d(np.arange(len(y)), kept)
            combinations = blocks.orthonormal(y[: len(previous), rest].conj().T @ previous)
            self.projection.restart(Selection(kept, rest, combinations))
            self._previous = blocks.as_small(np.equal.outer(kept, which).astype(blocks.dtype))


def _stalls(history: list[float], recent: int, factor: float) -> bool:
    """Whether the `recent` steps have failed to lower the least residual by this factor."""
    return len(history) > recent and factor * min(history[-recent:]) > min(history[:-recent])
