"""What a few products with random vectors reveal of a matrix, before the iteration starts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from multigpu.backend.protocol import Array
from multigpu.dense.subspace.blocks import Blocks
from multigpu.dense.subspace.operators import Operator

_LANCZOS_STEPS = 10
_MARGIN = 0.01


class Survey(NamedTuple):
    """Lanczos's quadrature of a Hermitian spectrum, and an interval that should hold it."""

    nodes: Array
    weights: Array
    low: float
    high: float

    @classmethod
    def of(cls, blocks: Blocks, a: Operator) -> Survey:
        x = older = blocks.random(a.rows.height, 1)
        x /= float(blocks.lengths(x)[0])
        alphas, betas = list[float](), list[float]()
        for _ in range(min(_LANCZOS_STEPS, a.rows.size)):
            y = a.multiply(x)
            if betas:
                y -= betas[-1] * older
            alphas.append(float(blocks.inner(x, y)[0, 0].real))
            y -= alphas[-1] * x
            betas.append(float(blocks.inner(y, y)[0, 0].real) ** 0.5)
            if betas[-1] <= 8 * blocks.eps * max(map(abs, alphas + betas)):
                break
            older, x = x, y / betas[-1]
        nodes, vectors = scipy.linalg.eigh_tridiagonal(alphas, betas[:-1])
        radii = betas[-1] * abs(vectors[-1]) + _MARGIN * np.ptp(nodes)
        own = cls(nodes, vectors[0] ** 2, nodes[0] - radii[0], nodes[-1] + radii[-1])
        return blocks.communicator.allgather_objects(own)[0]

    @property
    def norm(self) -> float:
        """This is at most the matrix's 2-norm."""
        return float(abs(self.nodes).max())

    def share_below(self, value: float) -> float:
        """Return about the least share of the eigenvalues that may lie below `value`."""
        return float(self.weights[self.nodes <= value][:-1].sum())

    def share_above(self, value: float) -> float:
        return float(self.weights[self.nodes > value][1:].sum())


def asymmetry(blocks: Blocks, a: Operator) -> float:
    """Return a lower bound on the 2-norm of A - A^H, from two random vectors."""
    x = blocks.random(a.rows.height, 2)
    h, lengths = blocks.inner(x, a.multiply(x)), blocks.lengths(x)
    return float((abs(h - h.conj().T) / np.outer(lengths, lengths)).max())
