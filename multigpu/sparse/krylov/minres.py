"""MINRES (Paige and Saunders, 1975), for Hermitian matrices that need not be definite."""

from __future__ import annotations

from multigpu.backend.protocol import Array
from multigpu.backend.sparse_protocol import Ratio
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import ONE, Space


def _of(x: Array) -> Ratio:
    return Ratio(1, (x,))


class Minres:
    """Lanczos's vectors u, and z = M^-1 u, are left at their length beta."""

    def __init__(self, space: Space, restart: int) -> None:
        self._space, self._vectors = space, [space.vector() for _ in range(5)]
        self._spare = space.vector() if space.preconditioner else None

    def improve(self, x: Array, r: Array, history: History) -> None:
        space, xp, (before, u, image, w, older) = self._space, self._space.backend.xp, self._vectors
        for v in (before, w, older):
            v.fill(0)
        space.combine((ONE, r), out=u)
        z = space.precondition(u, out=self._spare)
        previous = beta = phi = self._root(space.dot(u, z))
        cosine, sine, carried, above = 0 * beta - 1, 0 * beta, 0 * beta, 0 * beta
        while True:
            # The next u is (A z - alpha u) / beta - beta / previous before.
            (curvature,) = space.multiply(z, out=image, dots=[z])
            alpha, inverse = curvature.over[0] / (beta * beta), ONE / _of(beta)
            # The rotations so far turn this column of the tridiagonal matrix into that of R.
            delta, lowest = cosine * carried + sine * alpha, sine * carried - cosine * alpha
            space.combine((-_of(above), older), (inverse, z), (-_of(delta), w), out=older)
            terms = (
                (-_of(beta) / _of(previous), before),
                (inverse, image),
                (-_of(alpha) * inverse, u),
            )
            space.combine(*terms, out=before)
            before, u, w, older = u, before, older, w
            z = space.precondition(u, out=self._spare)
            previous, beta = beta, self._root(space.dot(u, z))
            above, carried, gamma = sine * beta, -cosine * beta, xp.sqrt(lowest**2 + beta**2)
            cosine, sine = lowest / gamma, beta / gamma
            step, phi = _of(cosine * phi), sine * phi
            space.combine((ONE / _of(gamma), w), out=w)
            space.combine((ONE, x), (step, w), out=x)
            # The residual follows from Lanczos's vector, so its 2-norm is known whatever M is.
            terms_of_r = (_of(sine) * _of(sine), r), (-step / _of(gamma), u)
            (squared_norm,) = space.combine(*terms_of_r, out=r, dots=[r])
            if not history.goes_on(space.vectors, squared_norm):
                return

    def _root(self, square: Ratio) -> Array:
        """An indefinite preconditioner gives NaN, which ends the run."""
        return self._space.backend.xp.sqrt(square.over[0].real).astype(square.over[0].dtype)
