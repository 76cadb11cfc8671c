"""New matrices as sums of old ones, shifted and scaled. That also slices, joins and transposes."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu.backend.entries import first_not_finite
from multigpu.backend.exponents import is_safe, shift_in_place, shifts_for, smallest_in_columns
from multigpu.backend.protocol import WHOLE, Array, Band, DType
from multigpu.backend.select import to_host
from multigpu.dense.matrix.distributed import DistributedMatrix
from multigpu.dense.matrix.distribution import Distribution
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled, in_place, pieces
from multigpu.errors import not_finite


def combine(
    grid: Grid,
    into: tuple[int, int] | Distribution,
    *terms: Term,
    diagonal: Any = None,
    below: int = 0,
    dtype: DType | None = None,
    task: str = "combine",
) -> DistributedMatrix:
    """Return the sum of `terms`, and of a `diagonal` that starts in row `below`.

    `into` is the result's shape or its distribution. The diagonal is a number or a host array.
    """
    distribution = into if isinstance(into, Distribution) else grid.distribution(into)
    copies = bool(terms) and _is_plain(terms[0]) and _covers(terms[0], distribution.shape)
    out = DistributedMatrix.empty(grid, distribution, dtype, zeroed=not copies)
    with grid.task(task, task, nbytes=2 * out.nbytes):
        for i, term in enumerate(terms):
            (_copy if copies and not i else add)(term, out)
        if diagonal is not None:
            add_diagonal(out, diagonal, below)
    return out


def part_of(a: DistributedMatrix, rows: slice, columns: slice) -> DistributedMatrix:
    down, across = range(a.shape[0])[rows], range(a.shape[1])[columns]
    return combine(a.grid, (len(down), len(across)), Term(a, at=(-down.start, -across.start)))


def conformed(grid: Grid, term: Term, distribution: Distribution) -> DistributedMatrix:
    """Return the term with that distribution, for reading. It is copied only if it must be."""
    a = term.matrix
    if a.dtype == grid.dtype and _is_plain(term):
        if isinstance(a, DistributedMatrix) and (term.trans, a.distribution) == ("N", distribution):
            return a
        pins_slabs = grid.paged and isinstance(a, DistributedMatrix)
        if (
            not (pins_slabs or a.streamed)
            and (views := in_place(grid, term, distribution)) is not None
        ):
            return views
    return combine(grid, distribution, term)


def add(term: Term, out: DistributedMatrix) -> None:
    for (rows, columns), piece in pieces(term, out):
        with out.patch(rows, columns) as target:
            out.backend.add(
                piece,
                out=target,
                scale=np.asarray(term.scale, float)[columns] if np.ndim(term.scale) else term.scale,
                band=term.band.seen_from(rows.start, columns.start),
                conjugate=term.trans == "C",
            )


def add_diagonal(a: DistributedMatrix, values: Any, below: int = 0) -> None:
    for rows, columns in a.diagonal_blocks(below):
        own = values[columns] if np.ndim(values) else values
        with a.patch(rows, columns) as block:
            index = a.backend.xp.arange(len(block))
            block[index, index] += a.backend.asarray(np.full(len(block), own, a.dtype))


def load(source: Tiled, name: str, out: DistributedMatrix, band: Band = WHOLE) -> Array:
    """Copy `band` of a caller's matrix into the corner of `out`, and return its columns' 1-norms.

    Raises if the band holds NaN or infinity. `name` is what the caller knows the matrix as.
    """
    sums = to_host(copy_with_sums(source, out, band))
    refuse_not_finite(out, name, sums, band)
    return sums


def shift(a: DistributedMatrix, shifts: Any) -> None:
    """Multiply the matrix, or each of its columns, by 2 to the power of `shifts`."""
    if np.any(shifts):
        own = np.broadcast_to(shifts, a.shape[1])[a.columns.indices(a.q)]
        for slab in a.slabs:
            shift_in_place(a.backend.xp, a.array(slab, write=True).T, own[slab.columns, None])


def shift_columns(b: DistributedMatrix, sums: Array) -> Any:
    """Shift right-hand sides with these 1-norms into the safe range, and return the shifts."""
    if is_safe(sums, b.dtype, sides=True).all():
        return 0
    shift(b, shifts := shifts_for(sums, smallest_of(b), b.dtype, sides=True))
    return shifts


def smallest_of(a: DistributedMatrix) -> Array:
    """Return each column's least modulus that is not zero, on every rank's host."""
    least, own = np.full(a.shape[1], np.inf), a.columns.indices(a.q)
    for slab in a.slabs:
        if (x := a.array(slab)).size:
            found = to_host(smallest_in_columns(a.backend.xp, x))
            least[own[slab.columns]] = np.minimum(least[own[slab.columns]], found)
    return -a.grid.world.allreduce(-least, largest=True)


def copy_with_sums(source: Tiled, out: DistributedMatrix, band: Band) -> Array:
    """Return the 1-norm of each column on the device, without waiting for it."""
    sums = out.backend.xp.zeros(out.shape[1])
    _copy(Term(source, band=band), out, sums)
    return out.grid.world.allreduce(sums)


def refuse_not_finite(a: DistributedMatrix, name: str, sums: Array, band: Band = WHOLE) -> None:
    """Raise for the first NaN or infinity in `band`, given the columns' 1-norms on the host."""
    if np.isfinite(sums).all():
        return
    found = []
    for columns in a.own_columns:
        for rows in a.rows.blocks(a.p) if not np.isfinite(sums[columns]).all() else ():
            top = max(rows.start, columns.start + band.low)
            if top < (bottom := min(rows.stop, columns.stop + band.high)):
                tile, seen = a.tile(slice(top, bottom), columns), band.seen_from(top, columns.start)
                if bad := first_not_finite(tile, sums[columns], seen):
                    found.append((columns.start + bad[0], top + bad[1], bad[2]))
    first = min(found, key=lambda entry: entry[:2], default=None)
    if entries := list(filter(None, a.grid.world.allgather_objects(first))):
        column, row, value = min(entries, key=lambda entry: entry[:2])
        raise a.grid.failure(not_finite(name, value, row, column))


def on_host(a: DistributedMatrix, columns: slice | None = None) -> Array:
    """Return a few columns as the same host array on every rank."""
    columns = columns or slice(0, a.shape[1])
    out = np.zeros((len(a), columns.stop - columns.start), a.dtype, order="F")
    own = a.columns.indices(a.q, columns.start)
    if out.size and (own := own[own < columns.stop] - columns.start).size:
        out[np.ix_(a.rows.indices(a.p), own)] = to_host(a.view(slice(0, len(a)), columns))
    return a.grid.world.allreduce(out)


def _copy(term: Term, out: DistributedMatrix, sums: Array = None) -> None:
    for (rows, columns), piece in pieces(term, out):
        with out.patch(rows, columns, replaces=True) as target:
            out.backend.copy(
                piece,
                out=target,
                band=term.band.seen_from(rows.start, columns.start),
                sums=None if sums is None else sums[columns],
            )


def _is_plain(term: Term) -> bool:
    conjugates = term.trans == "C" and term.matrix.dtype.kind == "c"
    return not (conjugates or np.ndim(term.scale)) and term.scale == 1 and term.band == WHOLE


def _covers(term: Term, shape: tuple[int, int]) -> bool:
    return all(
        k <= 0 and k + own >= n for k, own, n in zip(term.at, term.shape, shape, strict=True)
    )
