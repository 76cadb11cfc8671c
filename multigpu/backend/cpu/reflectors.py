"""The steps for each column of a blocked reduction."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from multigpu.backend.cpu import blas
from multigpu.backend.cpu.fortran import call
from multigpu.backend.protocol import Array


class CpuReflectors:
    def make(self, x: Array, reflector: Array) -> None:
        v = reflector[-len(x) :]
        v[:] = x
        call("larfg", v, len(v), v[:1], v[1:], 1, reflector[:1])
        reflector[1], v[0] = v[0], 1

    def hermitian_product(
        self, a: Array, rows: Array, columns: Array, order: int
    ) -> Callable[[Array, Array], None]:
        def multiply(v: Array, out: Array) -> None:
            blas.gemm(1, a, v[columns], 0, part := np.empty((len(rows), 1), a.dtype))
            out[:], out[rows] = 0, part

        return multiply

    def complete(self, reflector: Array, y: Array, left: Array, right: Array) -> None:
        tau, v = reflector[0], reflector[2:]
        w = tau * y[:, 0]
        w -= tau * np.vdot(w, v) / 2 * v
        left[:, 0] = right[:, 1] = v
        left[:, 1] = right[:, 0] = w
