"""The conjugate gradient method (Hestenes and Stiefel, 1952)."""

from __future__ import annotations

from multigpu.backend.protocol import Array
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import ONE, Space


class Cg:
    def __init__(self, space: Space, restart: int) -> None:
        self._space, self._vectors = space, [space.vector() for _ in range(2)]

    def improve(self, x: Array, r: Array, history: History) -> None:
        space, (p, q) = self._space, self._vectors
        z = space.precondition(r, out=q)
        (rho,) = space.combine((ONE, z), out=p, dots=[r])
        while True:
            # alpha = r^H z / p^H A p
            (curvature,) = space.multiply(p, out=q, dots=[p])
            alpha = rho / curvature
            space.combine((ONE, x), (alpha, p), out=x)
            (squared_norm,) = space.combine((ONE, r), (-alpha, q), out=r, dots=[r])
            if not history.goes_on(space.vectors, squared_norm):
                return
            # p = z + beta p, for z = M^-1 r
            z = space.precondition(r, out=q)
            previous, rho = rho, squared_norm if z is r else space.dot(r, z)
            space.combine((rho / previous, p), (ONE, z), out=p)
