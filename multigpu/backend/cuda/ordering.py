"""cuSOLVER can return values that lie within rounding error of each other out of order."""

from __future__ import annotations

import cupy

from multigpu.backend.protocol import Array


def put_in_order(values: Array, vectors: list[Array], *, descending: bool) -> None:
    """Sort each row of `values`, and the columns of the stacks `vectors` with it, in place."""
    keys = -values if descending else values
    if (wrong := cupy.flatnonzero((keys[:, 1:] < keys[:, :-1]).any(axis=1))).size:
        place = wrong[:, None], cupy.argsort(keys[wrong], axis=1)
        for x in (values, *(stack.swapaxes(1, 2) for stack in vectors)):
            x[wrong] = x[place]
