"""A solve in pieces that also finds its suspects, and judges them as `sensitivity` does.

A suspect is a system whose solution may have grown. Its pieces are solved and joined once more, for
the rounding errors of their own equations. A well-conditioned dominant matrix is never one.
"""

from __future__ import annotations

import numpy as np

from multigpu.backend.protocol import GROWTH_BITS, Array, Backend, Breakdown
from multigpu.backend.reducing import along, any_true, first_true, unravel
from multigpu.batched import sensitivity, spike
from multigpu.batched.band_block import Options, placed, singular, solve_on_device
from multigpu.batched.spike import Arrays
from multigpu.runtime.data.regions import spans
from multigpu.runtime.monitoring.telemetry import named

TO_JOIN = *spike.TO_JOIN, "gain"
"""These are the arrays of each piece that `join_ties` takes."""
TO_JUDGE = *spike.TO_JOIN, "sizes", "peak_row"
"""These are the arrays of each finished piece that `judge` takes, if there are suspects."""


@named("piece")
@np.errstate(all="ignore")
def solve_piece(
    backend: Backend, options: Options, n: int, coupled: tuple[bool, bool], *operands: Array
) -> Arrays:
    """Add each system's `gain`: how far the piece magnifies a random b of its rows' own size."""
    xp, axis = backend.xp, options.axis
    *diagonals, b = placed(backend, operands, options.dtype)
    arrays = spike.solve_piece(backend, options, n, coupled, *diagonals, b).by_name
    *batch, m = arrays["g"].shape
    weights = np.random.default_rng(0).uniform(-1, 1, m).astype(options.dtype)
    side = diagonals[1] * xp.asarray(weights.reshape(m, *[1] * (len(batch) - axis)))
    gain = along("max", xp.abs(solve_on_device(backend, diagonals, side, axis)[0]), axis)
    gain = xp.broadcast_to(xp.maximum(gain, 1), tuple(batch)).copy()
    if "unsafe" in arrays:
        gain.reshape(-1)[arrays["unsafe"]] = np.inf
    return Arrays({**arrays, "gain": gain})


@np.errstate(all="ignore")
def join_ties(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    ties: Array,
    vanished: Array,
    gains: Array,
) -> Arrays:
    """Add the flat indices of the `suspects`, if there are any."""
    xp, joined = backend.xp, spike.join_ties(backend, options, pieces, origin, ties, vanished)
    x = joined.by_name["x"]
    peak, drive = (along("max", xp.abs(v), 0) for v in (x, ties[:, :, 4].reshape(x.shape)))
    risk = along("max", gains, 0) * (np.finfo(x.dtype).eps * 2**GROWTH_BITS)
    suspect = xp.isfinite(peak) & ~((risk < 1) & (risk * spike.LARGEST_SPIKES * peak <= drive))
    return Arrays({"x": x, "suspects": xp.flatnonzero(suspect)}) if any_true(suspect) else joined


@named("finish")
@np.errstate(all="ignore")
def finish_piece(
    backend: Backend,
    options: Options,
    n: int,
    j: int,
    coupled: tuple[bool, bool],
    piece: Arrays,
    around: Arrays,
    *blocks: Array,
) -> Arrays:
    """Return the unknowns of piece j as `x`, with what `judge` needs.

    The `blocks` are its three diagonals.
    """
    xp, axis, ends = backend.xp, options.axis, around.by_name["x"]
    x = spike.expand_piece(backend, axis, piece, ends)
    if (suspects := around.by_name.get("suspects")) is None:
        return Arrays({"x": x})

    lines = [xp.moveaxis(v, axis, -1) for v in (*placed(backend, blocks, x.dtype), x)]
    rows = spike.rows_of(xp, lines, lines[3].shape, suspects, coupled).swapaxes(1, 2)
    diagonals, own = rows[:3], rows[3]
    ends, m = ends.reshape(4, -1)[:, suspects], own.shape[1]
    rounding = sensitivity.rounding_of(xp, xp.concatenate([ends[:1].T, own, ends[3:].T], 1))
    errors = sum(xp.abs(diagonals[k]) * rounding[:, k : k + m] for k in range(3))
    probes = sensitivity.probes(xp, errors, seed=j)
    probed = spike.solve_piece(
        backend, options._replace(axis=2), n, coupled, *diagonals[:, None], probes
    )

    # The change has a part of the piece's own, and one that follows from the change at its ends.
    # If the system is singular, that one is magnified inside the piece just as x's ends are.
    ends = xp.stack([ends] * sensitivity.PROBES, 1)
    alone, driven = (spike.expand_piece(backend, 2, probed, e) for e in (0 * ends, ends))
    at_ends = along("max", xp.abs(ends[:, 0]), 0)
    magnified = sensitivity.largest(xp, driven - alone) / xp.where(at_ends == 0, 1, at_ends)
    sizes = xp.stack([sensitivity.largest(xp, own), sensitivity.largest(xp, alone), magnified])
    ties = {name: probed.by_name[name] for name in spike.TO_JOIN}
    return Arrays({"x": x, **ties, "sizes": sizes, "peak_row": along("argmax", xp.abs(own), 1)})


@np.errstate(all="ignore")
def judge(
    backend: Backend,
    options: Options,
    pieces: tuple[int, ...],
    origin: tuple[int, ...],
    joined: Arrays,
    *stacked: Array,
) -> Arrays:
    """Return the flat indices of the `lost` systems, or raise for the first."""
    xp, (*ties, sizes, peak_rows) = backend.xp, stacked
    ends = spike.join_ties(backend, options._replace(raises=False), pieces, origin, *ties)
    around = xp.stack([spike.ends_of(backend, ends, j).by_name["x"] for j in range(len(pieces))])
    at_ends = along("max", along("max", xp.abs(around), 1), 1)
    peaks, alone, magnified = sizes.swapaxes(0, 1)
    change = along("max", alone + at_ends * xp.maximum(magnified, 1), 0)
    lost = sensitivity.is_lost(xp, change, along("max", peaks, 0))
    suspects, batch, axis = joined.by_name["suspects"], joined.by_name["x"].shape[1:], options.axis
    if options.raises and (i := first_true(lost)) is not None:
        j = int(peaks[:, i].argmax())
        found = Breakdown(int(suspects[i]), spans(pieces)[j].start + int(peak_rows[j, i]))
        raise singular(found, (*batch[:axis], sum(pieces), *batch[axis:]), axis, origin)
    return Arrays({"lost": suspects[lost]})


@named("result")
def result_of(backend: Backend, axis: int, finished: Arrays, verdict: Arrays) -> Array:
    x = finished.by_name["x"]
    if len(lost := verdict.by_name.get("lost", ())):
        lines = backend.xp.moveaxis(x := x.copy(), axis, -1)[None]
        lines[unravel(lost, lines.shape[:-1])] = np.nan
    return x
