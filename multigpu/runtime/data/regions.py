"""Bringing a region of an array, however it is chunked, to one worker."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

from multigpu.backend.protocol import Array, Backend, DType, is_column_major
from multigpu.backend.select import backend_of, to_host
from multigpu.runtime.data.gpu_array import unwrapped
from multigpu.runtime.data.loans import Loan
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.data.recipes import LAZY, Recipe
from multigpu.runtime.execution.plan import CLIENT, Chunks, Handle, Plan, Source
from multigpu.runtime.monitoring.telemetry import named

Region = tuple[slice, ...]


@dataclass
class Pieces(DevicePayload):
    """Views or loans of chunks, each with the part of the region that it fills."""

    items: list[tuple[Region, Array]]

    def arrays(self) -> Iterable[Array]:
        return [array for _, array in self.items if not isinstance(array, Loan)]


def each_piece(payloads: Sequence[Pieces]) -> Iterator[tuple[Region, Array]]:
    for payload in payloads:
        yield from payload.items


def spans(sizes: Iterable[int]) -> list[slice]:
    return [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]


def even_sizes(total: int, most: int) -> tuple[int, ...]:
    count = min(total, most)
    return tuple(total // count + (i < total % count) for i in range(count))


def regions_of(chunks: Chunks) -> list[Region]:
    """Of each chunk, in C order."""
    return list(product(*map(spans, chunks)))


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def _overlaps(edges: Sequence[int], wanted: slice) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each chunk that meets `wanted`, and where, in the chunk and in `wanted`."""
    for index in range(bisect_right(edges, wanted.start) - 1, bisect_left(edges, wanted.stop)):
        chunk = slice(edges[index], edges[index + 1])
        start, stop = max(chunk.start, wanted.start), min(chunk.stop, wanted.stop)
        if start < stop:
            within_chunk = slice(start - chunk.start, stop - chunk.start)
            yield index, within_chunk, slice(start - wanted.start, stop - wanted.start)


def _by_holder(source: Source, region: Region) -> dict[str, list[tuple[Handle, Region, Region]]]:
    found = defaultdict(list)
    for overlap in product(*map(_overlaps, source.edges, region)):
        place, within_chunk, within_region = zip(*overlap, strict=True) if overlap else [()] * 3
        chunk, holder = source.blocks[place]
        found[holder].append((chunk, within_chunk, within_region))
    return found


def holders_of(source: Source, region: Region) -> list[str]:
    return list(_by_holder(source, region))


def bring(
    plan: Plan, source: Source, region: Region, *, to: str, movable: bool = False
) -> list[Handle]:
    """Return handles of the `Pieces` that make up `region`, for one call on worker `to`.

    Chunks are cut where they lie, so only the wanted entries travel.
    """
    handles = []
    for holder, overlaps in _by_holder(source, region).items():
        chunks, cuts = [chunk for chunk, *_ in overlaps], [cut for _, *cut in overlaps]
        if holder == CLIENT:
            ((where, piece),) = _views(chunks, cuts).items
            handles.append(plan.send(Pieces([(where, plan.lend(to_host(piece), to=to))]), to=to))
        elif holder in (to, LAZY):
            handles.append(plan.inline(_views, chunks, cuts))
        else:
            handles.append(plan.call(_cut, chunks, cuts, on=holder, priority=1, movable=movable))
    return handles


def _views(chunks: list[Array], cuts: list[list[Region]]) -> Pieces:
    pairs = zip((x.follow() if isinstance(x, Recipe) else x for x in chunks), cuts, strict=True)
    return Pieces([(where, unwrapped(chunk)[(*within, ...)]) for chunk, (within, where) in pairs])


@named("cut")
def _cut(backend: Backend, chunks: list[Array], cuts: list[list[Region]]) -> Pieces:
    # On the device first: from there the pieces reach their worker by IPC rather than by TCP.
    return Pieces([(where, backend.asarray(piece)) for where, piece in _views(chunks, cuts).items])


@named("assemble")
def assemble(
    backend: Backend, payloads: list[Pieces], shape: tuple[int, ...], dtype: DType, share: bool
) -> Array:
    """The region as one array on the device. With `share`, a lone piece is not copied."""
    pieces = list(each_piece(payloads))
    if len(pieces) == 1:
        ((_, piece),) = pieces
        if isinstance(piece, Loan):
            return piece.read(backend).astype(dtype, copy=False)
        if share or backend_of(piece) is not backend:
            return backend.asarray(piece.astype(dtype, copy=False))
    order = "F" if pieces and is_column_major(pieces[0][1]) else "C"
    chunk = backend.xp.empty(shape, dtype, order)
    for where, piece in pieces:
        target, values = chunk[(*where, ...)], backend.asarray(piece.astype(dtype, copy=False))
        # CuPy's threads run along the last axis.
        backend.xp.copyto(*((target.T, values.T) if order == "F" else (target, values)))
    return chunk
