"""How large an answer can be, and which problems are refused for it."""

from __future__ import annotations

import math

import numpy as np

from multigpu.backend.protocol import Array

MOST_UNKNOWNS = 2**12
MOST_ENTRIES = 2**24
MOST_BITS = 2**18
"""Of one integer of the answer."""
MOST_BYTES = 2**32
"""Of all of them, and of the matrix with every entry as long as its longest."""

_REMEDY = "split it into independent systems, or remove equations and unknowns"


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"a must be a matrix, with one row of equal length for each equation, "
            f"not of shape {shape}"
        )
    if shape[1] > MOST_UNKNOWNS or math.prod(shape) > MOST_ENTRIES:
        raise ValueError(
            f"a has shape {shape}, and the limits are {MOST_UNKNOWNS:,} columns and "
            f"{MOST_ENTRIES:,} entries; {_REMEDY}"
        )


def check_growth(a: Array) -> None:
    """The rank is not known yet, so this takes the worst."""
    bits = minor_bits(a)
    if bits[-1] > MOST_BITS:
        raise ValueError(
            f"the answer's integers could have {bits[-1]:,.0f} bits, and the limit is "
            f"{MOST_BITS:,}; divide the rows of a by their common factors, or {_REMEDY}"
        )
    ranks = np.arange(1, len(bits) + 1)
    needed = max((ranks * (a.shape[1] - ranks) * bits).max(), a.size * bits[0]) / 8
    if needed > MOST_BYTES:
        raise ValueError(
            f"the integers of this problem could take {needed:,.0f} bytes, and the limit is "
            f"{MOST_BYTES:,}; {_REMEDY}"
        )


def minor_bits(a: Array) -> Array:
    """For each order from 1, log2 of Hadamard's bound on the minors up to that order."""
    squares = np.square(a if a.dtype == object else a.astype(float))
    bounds = []
    for axis in (0, 1):
        largest = np.sort(squares.sum(axis))[::-1][: min(a.shape)]
        bounds.append(np.cumsum([math.log2(max(x, 1)) / 2 for x in largest]))
    return np.minimum(*bounds)
