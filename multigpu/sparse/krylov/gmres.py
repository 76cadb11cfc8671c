"""Restarted GMRES (Saad and Schultz, 1986), preconditioned on the right."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import ONE, Space

_TOLERATED_LOSS = 1e-5
"""The orthogonality that the basis may lose. A loss slows GMRES, but cannot falsify its result."""


class Gmres:
    def __init__(self, space: Space, restart: int) -> None:
        self._space, self._v, self._z = space, space.vector(), space.vector()
        self._basis = space.backend.empty(len(self._v), restart + 1, space.dtype)
        self._hessenberg = space.backend.xp.zeros((restart, restart + 1), space.dtype)
        """H is stored transposed, so that each step's entries are contiguous."""
        self._passes = 2

    def improve(self, x: Array, r: Array, history: History) -> None:
        space, basis, xp = self._space, self._basis, self._space.backend.xp
        problem = _LeastSquares(self._normalize(r, 0).item(), space.dtype)
        steps = min(len(self._hessenberg), history.left)
        for j in range(steps):
            self._arnoldi(j)
            if (j + 1) % history.ahead == 0 or j + 1 == steps:
                columns = to_host(self._hessenberg[len(problem.columns) : j + 1])
                history.extend(problem.take(columns, history.enough))
                if problem.finished:
                    break
        if problem.columns:
            self._passes = (
                2 if problem.finished or self._loss(len(problem.columns)) > _TOLERATED_LOSS else 1
            )
            # x += M^-1 V y
            y = xp.asarray(problem.solution()[:, None], space.dtype)
            space.backend.gemm(1, basis[:, : len(y)], y, 0, r[:, None])
            space.combine((ONE, x), (ONE, space.precondition(r, out=self._z)), out=x)

    def _loss(self, steps: int) -> float:
        """Estimate the orthogonality that one Gram-Schmidt pass would have lost in this cycle.

        The loss is epsilon times the squared condition of [r, A V], which is that of [e_1, H].
        """
        rows = np.vstack([np.eye(1, steps + 1), to_host(self._hessenberg[:steps, : steps + 1])])
        condition = np.linalg.cond(rows / abs(rows).max(axis=1, keepdims=True))
        # Every rank must make the same choice, however its LAPACK rounds.
        (condition,) = self._space.largest(self._space.backend.xp.full(1, condition))
        return np.finfo(self._space.dtype).eps * condition**2

    def _normalize(self, w: Array, j: int) -> Array:
        norm = np.sqrt(self._space.dot(w, w).over[0].real).astype(self._space.dtype)
        self._space.backend.xp.divide(w, norm, self._v)
        self._basis[:, j] = self._v
        return norm.real

    def _arnoldi(self, j: int) -> None:
        """Extend the basis by classical Gram-Schmidt: few allreduces, and stable if done twice."""
        space, backend, h = self._space, self._space.backend, self._hessenberg[j]
        earlier, w = self._basis[:, : j + 1], self._basis[:, j + 1 : j + 2]
        space.multiply(space.precondition(self._v, out=self._z), out=w[:, 0])
        h.fill(0)
        for _ in range(self._passes):
            parts = backend.xp.empty((j + 1, 1), space.dtype)
            backend.gemm(1, earlier, w, 0, parts, trans_a="C")
            backend.gemm(-1, earlier, space.communicator.allreduce(parts), 1, w)
            h[: j + 1] += parts[:, 0]
        h[j + 1 : j + 2] = self._normalize(w[:, 0], j + 1)
        space.flops += 4 * self._passes * earlier.size


class _LeastSquares:
    """The problem min |norm e_1 - H y|, kept triangular by Givens rotations as H grows."""

    def __init__(self, norm: float, dtype: DType) -> None:
        self.columns: list[Array] = []
        self.finished = False
        self._rotations: list[tuple[complex, complex]] = []
        self._side: list[complex] = [norm]
        self._wide, self._eps = np.result_type(dtype, np.float64), np.finfo(dtype).eps

    def take(self, columns: Array, enough: float) -> list[float]:
        """Add columns of H until finished, and return the residual's norm after each one added."""
        norms = []
        for column in columns:
            j, h = len(self.columns), column.tolist()
            for i, (c, s) in enumerate(self._rotations):
                h[i], h[i + 1] = c.conjugate() * h[i] + s * h[i + 1], c * h[i + 1] - s * h[i]
            pivot = np.hypot(abs(h[j]), abs(h[j + 1]))
            self.finished = not self._eps * abs(column).max() < pivot < np.inf
            if not self.finished:
                c, s = h[j] / pivot, h[j + 1] / pivot  # s is real, so it needs no conjugate.
                self._rotations.append((c, s))
                self.columns.append(np.array([*h[:j], pivot], self._wide))
                self._side[j:] = c.conjugate() * self._side[j], -s * self._side[j]
                norms.append(abs(self._side[-1]))
                self.finished = norms[-1] <= enough
            if self.finished:
                break
        return norms

    def solution(self) -> Array:
        upper = np.zeros((len(self.columns),) * 2, self._wide)
        for j, column in enumerate(self.columns):
            upper[: j + 1, j] = column
        return scipy.linalg.solve_triangular(upper, np.array(self._side[:-1]), check_finite=False)
