"""Restarted GMRES (Saad and Schultz, 1986), preconditioned on the right."""

from __future__ import annotations

from itertools import zip_longest

import numpy as np
import scipy.linalg

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import ONE, Space

_TOLERATED_LOSS = 1e-5
"""The orthogonality that the basis may lose. A loss slows GMRES, but cannot falsify its result."""


class Gmres:
    """The basis is left at its lengths, which saves a pass over each vector."""

    def __init__(self, space: Space, restart: int) -> None:
        self._space, self._z = space, space.vector()
        self._basis, self._each = space.basis(restart + 1)
        xp, wide = space.backend.xp, np.result_type(space.dtype, np.float64)
        self._squares = xp.zeros((restart + 1, space.width), wide)
        self._dots = xp.zeros((restart, 2, restart, space.width), wide)
        """Each step's inner products with the basis, in each pass."""
        self._passes = 2

    def improve(self, x: Array, r: Array, history: History) -> None:
        space, steps = self._space, min(len(self._dots), history.left)
        self._squares[0] = space.combine((ONE, r), out=self._each[0], dots=[r])[0].over[0]
        norms = np.sqrt(to_host(self._squares[0]).real)
        problems, taken = [_LeastSquares(norm, space.dtype) for norm in norms], 0
        hessenberg = np.zeros((space.width, steps, steps + 1), self._dots.dtype)
        for j in range(1, steps + 1):
            self._arnoldi(j)
            if j % history.ahead == 0 or j == steps:
                lengths = self._read(slice(taken, j), hessenberg)
                each = zip(problems, hessenberg[:, taken:j], history.enough, strict=True)
                found = [problem.take(columns, enough) for problem, columns, enough in each]
                history.extend(np.array(list(zip_longest(*found, fillvalue=-1))))
                if all(problem.finished for problem in problems):
                    break
                taken = j
        if count := max(len(problem.columns) for problem in problems):
            going = [not problem.finished for problem in problems]
            self._passes = 1 + (not any(going) or self._loss(hessenberg[going]) > _TOLERATED_LOSS)
            # x += M^-1 V y
            y = [np.pad(each.solution(), (0, count - len(each.columns))) for each in problems]
            over = space.backend.asarray(np.ascontiguousarray(-np.transpose(y) * lengths[:count]))
            r.fill(0)
            space.vectors.subtract(self._basis[:count], over, self._squares[:count], r, lower=False)
            space.combine((ONE, x), (ONE, space.precondition(r, out=self._z)), out=x)

    def _arnoldi(self, j: int) -> None:
        """Extend the basis by classical Gram-Schmidt: few allreduces, and stable if done twice."""
        space, earlier, w = self._space, self._basis[:j], self._each[j]
        space.multiply(space.precondition(self._each[j - 1], out=self._z), out=w)
        for number in range(self._passes):
            space.vectors.project(earlier, w, dots := self._dots[j - 1, number, :j])
            space.communicator.allreduce(dots)
            square = space.vectors.subtract(earlier, dots, self._squares[:j], w, lower=not number)
        self._squares[j] = space.communicator.allreduce(square)[0]
        space.rank.count(4 * self._passes * earlier.size)

    def _read(self, steps: slice, hessenberg: Array) -> Array:
        """Fill in these steps' columns of each H, stored transposed, and return the lengths."""
        lengths = np.sqrt(to_host(self._squares[: steps.stop + 1]).real)
        inverses = 1 / np.where(lengths, lengths, np.inf)
        for j, (first, second) in enumerate(to_host(self._dots[steps]), steps.start):
            dots = first[: j + 1] * inverses[j] + (second[: j + 1] if self._passes == 2 else 0)
            hessenberg[:, j, : j + 1] = (dots * inverses[: j + 1]).T
            hessenberg[:, j, j + 1] = lengths[j + 1]
        return lengths

    def _loss(self, hessenberg: Array) -> float:
        """Estimate the orthogonality that one Gram-Schmidt pass would have lost in this cycle.

        The loss is epsilon times the squared condition of [r, A V], which is that of [e_1, H].
        """
        rows = np.insert(hessenberg, 0, np.eye(1, hessenberg.shape[2]), axis=1)
        condition = np.linalg.cond(rows / abs(rows).max(axis=2, keepdims=True)).max(keepdims=True)
        # Every rank must make the same choice, however its LAPACK rounds.
        self._space.communicator.allreduce(condition, largest=True)
        return np.finfo(self._space.dtype).eps * condition[0] ** 2


class _LeastSquares:
    """The problem min |norm e_1 - H y|, kept triangular by Givens rotations as H grows."""

    def __init__(self, norm: float, dtype: DType) -> None:
        self.columns: list[Array] = []
        self.finished = not norm
        self._rotations: list[tuple[complex, complex]] = []
        self._side: list[complex] = [norm]
        self._wide, self._eps = np.result_type(dtype, np.float64), np.finfo(dtype).eps

    def take(self, columns: Array, enough: float) -> list[float]:
        """Add columns of H until finished, and return the residual's norm after each one added."""
        norms = []
        for column in () if self.finished else columns:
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
        side = np.array(self._side[:-1], self._wide)
        return scipy.linalg.solve_triangular(upper, side, check_finite=False)
