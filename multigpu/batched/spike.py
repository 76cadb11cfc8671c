"""Tridiagonal systems that Dask has cut into pieces, solved where the pieces lie.

Each piece solves for its own right-hand side, g, and for the influence of the unknown on either
side of it, the spikes v and w, so that x = g - v x[-1] - w x[m] (Polizzi and Sameh, Parallel
Computing 32, 2006). The first and last of those rows are all that travels: together they make a
small pentadiagonal system. A piece that is singular, or whose spikes are large enough to
amplify errors, is condensed by rotations instead.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend, Breakdown
from multigpu.backend.reducing import all_true, along, any_true, first_true, unravel
from multigpu.batched import orthogonal
from multigpu.batched.band_block import (
    Options,
    placed,
    singular,
    singular_tolerance,
    solve_on_device,
)
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.regions import spans
from multigpu.runtime.monitoring.telemetry import named

TO_JOIN = "tie", "vanished"
"""These are the arrays of each piece that `join_ties` takes."""
LARGEST_SPIKES = 4
"""Of |v| + |w|. The residual grows in proportion; a dominant matrix stays below 1."""


@dataclass
class Arrays(DevicePayload):
    by_name: dict[str, Array]

    def arrays(self) -> Iterable[Array]:
        return self.by_name.values()


@named("piece")
def solve_piece(
    backend: Backend, options: Options, n: int, coupled: tuple[bool, bool], *operands: Array
) -> Arrays:
    xp, axis = backend.xp, options.axis
    *diagonals, b = placed(backend, operands, options.dtype)
    g, _ = solve_on_device(backend, diagonals, b, axis)
    m = g.shape[axis]

    def last_axis(x: Array) -> Array:
        return xp.moveaxis(x, axis, -1)

    def spike(side: int) -> Array:
        """It has the matrices' shape, so a matrix that systems share has one."""
        outer = diagonals[2 * side]
        sizes = outer.shape if coupled[side] else [1] * g.ndim
        coupling = xp.zeros([m if i == axis else size for i, size in enumerate(sizes)], g.dtype)
        if not coupled[side]:
            return last_axis(coupling)
        last_axis(coupling)[..., -side] = last_axis(outer)[..., -side]
        return last_axis(solve_on_device(backend, diagonals, coupling, axis)[0])

    with np.errstate(all="ignore"):
        g, v, w = last_axis(g), spike(0), spike(1)
        tie = xp.zeros((2, 5, *g.shape[:-1]), g.dtype)
        for row, end in enumerate((0, -1)):
            tie[row, 0], tie[row, 1 + row] = v[..., end], 1
            tie[row, 3], tie[row, 4] = w[..., end], g[..., end]
        arrays = {"g": g, "v": v, "w": w, "tie": tie, "vanished": xp.full(g.shape[:-1], -1)}

        if not all_true(small := xp.abs(v) + xp.abs(w) <= LARGEST_SPIKES):
            safe = along("all", small, -1)
            unsafe = xp.flatnonzero(~xp.broadcast_to(safe, g.shape[:-1]))
            rows = rows_of(xp, [last_axis(x) for x in (*diagonals, b)], g.shape, unsafe, coupled)
            condensed = orthogonal.condense(xp, rows, singular_tolerance(n, g.dtype))
            tie.reshape(2, 5, -1)[:, :, unsafe] = condensed.tie
            arrays["vanished"].reshape(-1)[unsafe] = condensed.vanished
            arrays.update(unsafe=unsafe, rows=rows)
    return Arrays(arrays)


def rows_of(
    xp: Any,
    operands: list[Array],
    shape: tuple[int, ...],
    chosen: Array,
    coupled: tuple[bool, bool],
) -> Array:
    """(4, m, systems) for the systems with these flat indices, with zeros at uncoupled ends."""
    batch, m = (1, *shape[:-1]), shape[-1]
    index = unravel(chosen, batch)
    rows = xp.zeros((4, m, len(chosen)), operands[0].dtype)
    for k, x in enumerate(operands):
        length = m if x.shape[-1] == 1 else x.shape[-1]
        part = slice(m - length, m) if k == 0 else slice(length)
        rows[k, part] = xp.broadcast_to(x, (*batch, length))[index].T
    for side in (0, 1):
        if not coupled[side]:
            rows[2 * side, -side] = 0
    return rows


def join_ties(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    ties: Array,
    vanished: Array,
) -> Arrays:
    """The first and the last unknown of each piece in turn, along axis 0."""
    xp, n, rows = backend.xp, sum(pieces), spans(pieces)
    batch = ties.shape[3:]
    system = xp.zeros((6, 2 * len(pieces), *batch), options.dtype)
    system[1:, 0::2] = xp.moveaxis(ties[:, 0], 0, 1)
    system[:4, 1::2], system[5, 1::2] = xp.moveaxis(ties[:, 1, :4], 0, 1), ties[:, 1, 4]

    # The ties carry the rounding errors of whole pieces.
    tolerance = singular_tolerance(n, options.dtype)
    x, (breakdown, _) = solve_on_device(
        backend, list(system[:5]), system[5], 0, periodic=options.periodic, tolerance=tolerance
    )
    found = []
    if breakdown:
        piece = rows[breakdown.pivot // 2]
        found.append(
            Breakdown(breakdown.system, (piece.start, piece.stop - 1)[breakdown.pivot % 2])
        )
    within = along("any", vanished >= 0, 0)
    if any_true(within):
        within = within & along("all", xp.isfinite(ties).reshape(-1, *batch), 0)
    if (first := first_true(within)) is not None:
        pivots = vanished.reshape(len(pieces), -1)[:, first]
        j = int((pivots >= 0).argmax())
        found.append(Breakdown(first, rows[j].start + int(pivots[j])))
        x = xp.where(within, np.nan, x)
    if found and options.raises:
        axis = options.axis
        raise singular(min(found), (*batch[:axis], n, *batch[axis:]), axis, origin)
    return Arrays({"x": x})


@named("ends")
def ends_of(backend: Backend, joined: Arrays, j: int) -> Arrays:
    x = joined.by_name["x"]
    ends = backend.xp.stack([x[(2 * j + k) % len(x)] for k in range(-1, 3)])
    return Arrays({**joined.by_name, "x": ends})


def expand_piece(backend: Backend, axis: int, piece: Arrays, ends: Array) -> Array:
    """Return a piece's unknowns, from its `ends`: x[-1], x[0], x[m-1] and x[m]."""
    xp, arrays = backend.xp, piece.by_name
    # In the solution's own axes, so that it keeps g's order in memory.
    g, v, w, before, after = (
        xp.moveaxis(x, -1, axis)
        for x in (arrays["g"], arrays["v"], arrays["w"], ends[0, ..., None], ends[3, ..., None])
    )
    with np.errstate(all="ignore"):
        x = g - v * before
        x -= w * after
        if (unsafe := arrays.get("unsafe")) is not None:
            levels = orthogonal.condense(xp, arrays["rows"], 0).levels
            lines = xp.moveaxis(x, axis, -1)[None]
            solved = orthogonal.expand(xp, levels, ends.reshape(4, -1)[:, unsafe])
            lines[unravel(unsafe, lines.shape[:-1])] = solved.T
    return x
