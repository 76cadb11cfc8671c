"""Taking a matrix beyond the devices' memory in rounds of columns.

A round stays on the devices while the earlier panels stream past it, since a plain right-looking
step would move the whole matrix every time. Each finished column makes way for the next round.
"""

from __future__ import annotations

from collections import Counter
from itertools import pairwise, zip_longest

from multigpu.dense.matrix.distributed import DistributedMatrix

_PASSING = 2.5
"""The panel in use and the next one, with their extras, take so many block columns."""


def rounds_of(a: DistributedMatrix, *, lower: bool = False) -> list[tuple[slice, slice | None]]:
    """Return the columns of each round, and of the next one. All ranks get the same answer.

    They are cut from the right, so that the narrowest comes first, when no panel passes it.
    """
    rows, columns, budget = a.rows, a.columns, a.grid.pager.budget
    if budget is None:
        return [(slice(0, columns.size), None)]
    starts, filled = [columns.size], Counter[int]()
    for (start, stop), owner in reversed(
        list(zip(pairwise(columns.edges), columns.owners, strict=True))
    ):
        stored = (rows.within(slice(start * lower, len(a)), p) for p in range(rows.parts))
        nbytes = a.dtype.itemsize * columns.edges[1] * max(x.stop - x.start for x in stored)
        if filled[owner] and filled[owner] + (1 + _PASSING) * nbytes > budget:
            starts.append(stop)
            filled.clear()
        filled[owner] += nbytes
    spans = [slice(*ends) for ends in pairwise([0, *reversed(starts)])]
    return list(zip_longest(spans, spans[1:]))


def make_way(
    a: DistributedMatrix,
    finished: slice,
    following: slice | None,
    extras: DistributedMatrix | None = None,
) -> None:
    """Start to save finished columns, and to bring those of the next round into their room."""
    if not a.grid.paged:
        return
    pager = a.grid.pager
    for matrix in filter(None, (a, extras)):
        for slab in matrix.slabs_in(finished):
            pager.retire(slab)
    all(
        pager.prefetch_whole(slab, a.dtype) for slab in (a.slabs_in(following) if following else ())
    )
