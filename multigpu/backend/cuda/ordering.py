"""cuSOLVER can return values that lie within rounding error of each other out of order."""

from __future__ import annotations

import cupy

from multigpu.backend.protocol import Array
from multigpu.backend.reducing import along, any_true, nearby


def put_in_order(values: Array, vectors: list[Array], *, descending: bool) -> None:
    """Sort each row of `values`, and the columns of the stacks `vectors` with it, in place."""
    (keys,) = nearby(values)
    keys = -keys if descending else keys
    if any_true(falls := keys[:, 1:] < keys[:, :-1]):
        wrong = cupy.flatnonzero(cupy.asarray(along("any", falls, 1)))
        place = wrong[:, None], cupy.argsort(cupy.asarray(keys)[wrong], axis=1)
        for x in (values, *(stack.swapaxes(1, 2) for stack in vectors)):
            x[wrong] = x[place]
