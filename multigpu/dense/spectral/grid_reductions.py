"""Reductions to tridiagonal and bidiagonal form over a grid, by LAPACK's blocked method (Dongarra,
Hammarling and Sorensen, J. Comput. Appl. Math. 27, 1989).

Within a panel the matrix stands for A - X Y^H, and is only multiplied. Every rank has the whole
panel, X and Y, so a column takes one broadcast and one sum. A's columns then store the reflectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from multigpu.backend.entries import conjugate_in_place
from multigpu.backend.protocol import LOWER, STRICTLY_LOWER, Array, Trans
from multigpu.backend.select import to_host
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.contiguous import Corner, contiguous_copy
from multigpu.dense.factorizations.householder import product_of_reflections
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term
from multigpu.dense.run import Output
from multigpu.dense.subspace.problems import rescaled
from multigpu.errors import overflow

_PANEL = {"cpu": 32, "cuda": 64}
_HEAD = 2
"""A reflector starts with tau and beta."""


class _Side:
    """A panel's columns of A or of A^H, their reflectors, and that side's factor of X Y^H."""

    def __init__(self, grid: Grid, corner: Corner, width: int, *, adjoint: bool = False) -> None:
        self._grid, self._corner, self._adjoint = grid, corner, adjoint
        self.columns, xp = corner.first_columns(width, adjoint=adjoint), grid.backend.xp
        self.reflectors = xp.zeros((_HEAD + len(self.columns), width), grid.dtype, order="F")
        self.factor = xp.zeros((len(self.columns), 2 * width), grid.dtype, order="F")
        self._inner = xp.empty((2 * width, 1), grid.dtype, order="F")

    def reflector(self, i: int, top: int, other: Array, used: int) -> Array:
        """Bring column i up to date, and return the reflector for its rows from `top` on."""
        backend, reflector = self._grid.backend, self.reflectors[:, i]
        column, factors = (
            self.columns[:, i : i + 1],
            (self.factor[:, :used], other[i : i + 1, :used]),
        )
        backend.gemm(-1, *factors, 1, column, trans_b="C")
        if top < len(column):
            backend.reflectors.make(self.columns[top:, i], reflector)
        # The ranks' columns may differ by rounding, and their reflectors then by far more.
        return self._grid.world.broadcast(reflector, 0)

    def correct(self, y: Array, v: Array, other: Array, used: int) -> None:
        """Turn y = A v into (A - X Y^H) v, or the same for the adjoint."""
        backend, inner = self._grid.backend, self._inner[:used]
        backend.gemm(1, other[:, :used], v, 0, inner, trans_a="C")
        backend.gemm(-1, self.factor[:, :used], inner, 1, y)

    def store(self, heads: Array) -> None:
        """Leave the reflectors in the matrix, and their tau and beta in `heads`."""
        heads[:_HEAD] = self.reflectors[:_HEAD]
        self._corner.set_first_columns(self.reflectors[_HEAD:], adjoint=self._adjoint)


def tridiagonalize(grid: Grid, given: Chunked) -> Output:
    a, scale = contiguous_copy(grid, given, grid.placement.block, LOWER, mirrored=True)
    n, backend = len(a), grid.backend
    heads = backend.xp.zeros((_HEAD + 1, n), grid.dtype)
    for span, corner in _panels(a, "tridiagonalize"):
        side, order = _Side(grid, corner, width := span.stop - span.start), corner.shape[0]
        x, y, image = side.factor, side.factor.copy("F"), backend.packed(order, 1, grid.dtype)
        multiply = backend.reflectors.hermitian_product(
            corner.array, corner.rows, corner.columns, order
        )
        for i in range(width):
            reflector, used = side.reflector(i, i + 1, y, 2 * i), 2 * i
            multiply(v := reflector[_HEAD:, None], image)
            side.correct(grid.world.allreduce(image), v, y, used)
            # H^H A H = A - v w^H - w v^H
            backend.reflectors.complete(
                reflector, image, x[:, used : used + 2], y[:, used : used + 2]
            )
        grid.counter.add_flops(image, 2 * width * corner.array.size)
        Corner(a, span.stop).subtract(x[width:], y[width:])
        heads[_HEAD, span] = side.columns.diagonal()
        side.store(heads[:, span])
    v = _reflections(a, (n, n), "N", 1)
    del a, corner, side, multiply
    tau, e, d = grid.world.broadcast(heads, 0)
    diagonals = _diagonals(grid, d, e, scale)
    return Output([*diagonals, product_of_reflections(v, backend.xp.roll(tau, 1))])


def bidiagonalize(grid: Grid, given: Chunked) -> Output:
    wide, backend = given.shape[0] < given.shape[1], grid.backend
    tall, name = (given.T, "the transpose of a") if wide else (given, "a")
    a, scale = contiguous_copy(grid, tall, grid.placement.block, name=name)
    m, n = a.shape
    heads = backend.xp.zeros((2, _HEAD, n), grid.dtype)
    for span, corner in _panels(a, "bidiagonalize"):
        width = span.stop - span.start
        left, right = (_Side(grid, corner, width, adjoint=each) for each in (False, True))
        for used in range(2 * width):
            # A column's reflection and a row's take turns. The former is A - u (tau A^H u)^H.
            i, of_row = divmod(used, 2)
            own, other = (right, left) if of_row else (left, right)
            reflector = own.reflector(i, i + of_row, other.factor, used)
            image = corner.times(v := reflector[_HEAD:, None], adjoint=not of_row)
            other.correct(image, v, own.factor, used)
            own.factor[:, used], other.factor[:, used] = v[:, 0], image[:, 0] * reflector[:1]
        Corner(a, span.stop).subtract(left.factor[width:], right.factor[width:])
        # Within the panel's square, each side must keep to its own triangle.
        left.reflectors[_HEAD : _HEAD + width] += right.reflectors[_HEAD : _HEAD + width].conj().T
        right.store(heads[1, :, span])
        left.store(heads[0, :, span])
    of_u, of_v = _reflections(a, (m, n), "N", 0), _reflections(a, (n, n), "C", 1)
    del a, corner, left, right, own, other
    (left_tau, d), (right_tau, e) = grid.world.broadcast(heads, 0)
    diagonals = _diagonals(grid, d, e, scale)
    u = product_of_reflections(of_u, left_tau)
    del of_u
    v = product_of_reflections(of_v, backend.xp.roll(right_tau, 1))
    if wide:  # A = conj(V) B^T U^T
        return Output([*diagonals, _conjugate(v), Term(u, trans="T")])
    return Output([*diagonals, u, Term(v, trans="C")])


def _panels(a: DistributedMatrix, operation: str) -> Iterator[tuple[slice, Corner]]:
    """Yield each panel, which lies within one block, and the matrix from there on."""
    grid, n = a.grid, a.shape[1]
    blocks = pairwise(a.columns.edges)
    edges = [edge for ends in blocks for edge in range(*ends, _PANEL[grid.backend.name])]
    before = grid.backend.record()
    for number, ends in enumerate(pairwise([*edges, n])):
        with grid.task(operation, "panel", number):
            yield slice(*ends), Corner(a, ends[0])
        before.wait()  # The host stays within two panels of its device.
        before = grid.backend.record()
        grid.progress.advance()


def _reflections(
    a: DistributedMatrix, shape: tuple[int, int], trans: Trans, shift: int
) -> DistributedMatrix:
    """Return the stored reflectors as a QR factorization has them, after `shift` identities."""
    placement = a.grid.placement
    distribution = Distribution.cyclic(shape, placement.block, placement.grid)
    return combine(a.grid, distribution, Term(a, 1, (0, shift), trans, STRICTLY_LOWER))


def _conjugate(a: DistributedMatrix) -> DistributedMatrix:
    for slab in a.slabs:
        conjugate_in_place(a.backend, a.array(slab, write=True))
    return a


def _diagonals(grid: Grid, d: Array, e: Array, scale: float) -> list[Array]:
    both = [rescaled(to_host(x).real, 1, scale, grid.dtype) for x in (d, e[:-1])]
    if not all(np.isfinite(x).all() for x in both):
        raise grid.failure(overflow("an entry of the reduced form", both[0].dtype))
    return both
