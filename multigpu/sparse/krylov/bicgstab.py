"""BiCGStab (van der Vorst, 1992), preconditioned on the right."""

from __future__ import annotations

from multigpu.backend.protocol import Array
from multigpu.sparse.krylov.history import History
from multigpu.sparse.krylov.space import ONE, Space


class Bicgstab:
    def __init__(self, space: Space, restart: int) -> None:
        self._space, self._vectors = space, [space.vector() for _ in range(5)]

    def improve(self, x: Array, r: Array, history: History) -> None:
        space, (shadow, p, v, t, spare) = self._space, self._vectors
        space.combine((ONE, r), out=shadow)
        (rho,) = space.combine((ONE, r), out=p, dots=[shadow])
        while True:
            # Take the step of BiCG, along M^-1 p.
            y = space.precondition(p, out=spare)
            (sigma,) = space.multiply(y, out=v, dots=[shadow])
            space.combine((ONE, x), (rho / sigma, y), out=x)
            space.combine((ONE, r), (-(rho / sigma), v), out=r)

            # Take the step along M^-1 r that leaves the least residual.
            z = space.precondition(r, out=spare)
            overlap, length = space.multiply(z, out=t, dots=[r, t])
            omega = space.conj(overlap) / length
            space.combine((ONE, x), (omega, z), out=x)
            squared_norm, following = space.combine((ONE, r), (-omega, t), out=r, dots=[r, shadow])
            if not history.goes_on(space.vectors, squared_norm):
                return

            # p = r + beta (p - omega v). If rho is zero, r's coefficient is NaN and halts the run.
            scale = following / sigma
            space.combine((scale / omega, p), (following / following, r), (-scale, v), out=p)
            rho = following
