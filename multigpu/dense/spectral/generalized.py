"""A x = lambda B x, as the standard problem of C = L^-1 A L^-H, where B = L L^H.

The errors of this reduction grow with the condition of B. So the pairs are checked against A and
B themselves, and refused if they have lost half their digits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from multigpu.backend.entries import drop_imaginary_diagonal
from multigpu.backend.protocol import LOWER, STRICTLY_LOWER, Array, DType, Trans
from multigpu.backend.select import to_host
from multigpu.batched import stacks
from multigpu.batched.chunk import Chunk
from multigpu.dense.blas.combination import add, combine
from multigpu.dense.blas.measures import in_range, is_finite, measure, read
from multigpu.dense.blas.product import product
from multigpu.dense.blas.sweeps import Sweep, sides_for, substitute
from multigpu.dense.factorizations import cholesky
from multigpu.dense.factorizations.triangles import Triangles
from multigpu.dense.matrix.chunks import Chunked
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.spectral.spectrum import Spectrum
from multigpu.dense.spectral.subsets import ByIndex, Subset
from multigpu.dense.subspace.problems import rescaled
from multigpu.errors import (
    ConvergenceError,
    IndefiniteMassError,
    NotPositiveDefiniteError,
    overflow,
)
from multigpu.runtime.monitoring.telemetry import named

Solver = Callable[[Grid, Tiled, Subset, bool], Spectrum]
"""It finds a subset of a standard problem's eigenvalues, and on request their vectors."""
MATRICES, FLOPS = 2.5, 7 / 3
"""The reduction adds the memory of so many matrices, and so many times n^3 flops."""


def _most_error(dtype: DType) -> float:
    return float(np.finfo(dtype).eps) ** 0.5


def _inaccurate(error: float, batch_index: tuple[int, ...] = ()) -> ConvergenceError:
    which = f" of problem {batch_index}" if batch_index else ""
    return ConvergenceError(
        f"an eigenpair{which} has a relative residual of {error:.1e}, since b is too close to "
        "singular; remove its nearly dependent directions, or use a wider dtype"
    )


def _mass_factor(grid: Grid, b: Tiled) -> Triangles:
    try:
        return cholesky.factor(grid, b)
    except NotPositiveDefiniteError as error:
        raise grid.failure(IndefiniteMassError(error.index)) from None


def solve(
    solver: Solver, grid: Grid, a: Tiled, b: Tiled, subset: Subset, vectors: bool
) -> Spectrum:
    (copy, of_b, _), n = in_range(read(grid, b, "C", name="b")), a.shape[0]
    factor = _mass_factor(grid, copy)
    copy, of_a, _ = in_range(read(grid, a, "C"))
    for trans in ("N", "C"):  # L^-1 (L^-1 A)^H
        copy = _divided(factor, Term(copy, trans=trans), "N")
    if not is_finite(copy):
        raise grid.failure(overflow("an eigenvalue", grid.dtype))

    # Without vectors there is nothing to check, which only a well-conditioned B can do without.
    least, nothing = 100 * _most_error(grid.dtype), Chunked.replicated(np.zeros(n, grid.dtype))
    checks = vectors or (factor.solve(nothing, grid.dtype, least_rcond=least)[1] or 0) < least
    values, y, method = solver(
        grid, copy, subset.shifted(round(np.log2(of_a) - np.log2(of_b))), checks
    )
    del copy
    x = None if y is None else _divided(factor, Term(y), "C")
    if x is not None and not (error := _error(a, b, values, x)) <= _most_error(grid.dtype):
        raise grid.failure(_inaccurate(error))
    if x is not None and of_b != 1:
        x = combine(grid, x.distribution, Term(x, of_b**0.5))
    return Spectrum(rescaled(values, of_b, of_a, grid.dtype), x if vectors else None, method)


def _divided(factor: Triangles, term: Term, trans: Trans) -> DistributedMatrix:
    """Return op(L)^-1 times the term."""
    add(term, x := sides_for(factor.matrix, term.shape, factor.matrix.dtype))
    substitute(factor.matrix, [Sweep(lower=True, trans=trans)], x)
    return x


def _error(a: Tiled, b: Tiled, values: Array, x: DistributedMatrix) -> float:
    """Return the largest backward error of the pairs, which belong to A and B once in range."""
    grid, terms, limits = x.grid, [], 0.0
    # Dividing by the larger of the two weights keeps the squares in range.
    weights = 1 / np.maximum(abs(values.astype(np.float64)), 1)
    for given, factors in ((a, weights), (b, -values * weights)):
        matrix, _, sizes = in_range(read(grid, given, "C"))
        terms.append(Term(product(grid, matrix, x), factors))
        limits += abs(factors) * sizes.one_norm
        del matrix
    residuals, lengths = (measure(y).squares ** 0.5 for y in (combine(grid, x.shape, *terms), x))
    return float((residuals / lengths / np.where(limits, limits, 1)).max(initial=0))


@named("eigh")
def of_chunk(
    chunk: Chunk, subset: ByIndex, vectors: bool, a: Array, b: Array
) -> tuple[list[Array], None]:
    backend, xp = chunk.backend, chunk.backend.xp
    a, b = (_whole(chunk, chunk.load(name, x, LOWER)) for name, x in (("a", a), ("b", b)))
    if not a.size:
        nothing = xp.empty((len(a), subset.size), np.finfo(a.dtype).dtype)
        empty = nothing, chunk.empty(a.shape[1], subset.size)
        return [chunk.shaped(x) for x in empty[: 1 + vectors]], None
    of_a, of_b = chunk.normalize(a), chunk.normalize(b)
    if ((failed := backend.potrf_stack(l := chunk.copied(b))) >= 0).any():
        flat = int((failed >= 0).argmax())
        raise IndefiniteMassError(failed[flat], chunk.locate(flat))
    c = a
    for _ in range(2):
        backend.trsm_stack(l, c := chunk.copied(c.conj().swapaxes(1, 2)), lower=True)
    chunk.check_finite(c, "an eigenvalue")
    (values, y), _ = stacks.eigh(chunk, True, chunk.shaped(c))
    values = values.reshape(len(a), -1)[:, slice(*subset)].copy()
    x = chunk.copied(y.reshape(a.shape)[:, :, slice(*subset)])
    backend.trsm_stack(l, x, lower=True, trans="C")

    with np.errstate(all="ignore"):
        residuals = abs(a @ x - b @ x * values[:, None]).sum(axis=1) / abs(x).sum(axis=1)
        norm_of_a, norm_of_b = (abs(m).sum(axis=1).max(axis=1)[:, None] for m in (a, b))
        limits = norm_of_a + abs(values) * norm_of_b
        errors = to_host(residuals / xp.where(limits == 0, 1, limits)).max(axis=1)
    if (bad := np.flatnonzero(~(errors <= _most_error(a.dtype)))).size:
        raise _inaccurate(errors[bad[0]], chunk.locate(int(bad[0])))
    chunk.unshift(values, of_a - of_b, "an eigenvalue")
    if of_b.any():
        x *= backend.asarray(np.exp2(of_b / 2).astype(values.dtype))[:, None, None]
    return [chunk.shaped(each) for each in (values, x)[: 1 + vectors]], None


def _whole(chunk: Chunk, lower: Array) -> Array:
    """Fill in the upper triangles of a flat stack."""
    drop_imaginary_diagonal(chunk.backend, lower)
    lower += chunk.clear(chunk.copied(lower), keep=STRICTLY_LOWER).conj().swapaxes(1, 2)
    return lower
