"""Refusing wrong shapes, before any work starts."""

from __future__ import annotations

from multigpu.backend.protocol import Array
from multigpu.batched.slab import current_slab
from multigpu.runtime.data.operands import broadcast_shapes, positive_integer


def check_matrix(a: Array, block: object, *, square: bool, stack: bool = False) -> int | None:
    """Refuse what is not a matrix, or with `stack` a stack. Returns `block`, checked too."""
    if a.ndim < 2 or (a.ndim > 2 and not stack) or (square and a.shape[-2] != a.shape[-1]):
        kind = "square matrix" if square else "matrix"
        wanted = f"a {kind} or a stack of them" if stack else f"one {kind}"
        raise ValueError(f"a must be {wanted}, not of shape {a.shape}")
    slab = current_slab.get()
    if slab and a.ndim == 2 and slab.height == len(a) != a.shape[1]:
        raise ValueError(
            f"inside iterate, this matrix of shape {a.shape} looks like one worker's rows of a "
            "larger one; use the function before or after the loop, or on a stack"
        )
    return check_block(block)


def check_block(block: object) -> int | None:
    return None if block is None else positive_integer("block", block)


def check_count(k: object, shape: tuple[int, ...]) -> int:
    """Return how many eigenvalues or singular values are asked for."""
    if (count := positive_integer("k", k)) > min(shape[-2:]):
        raise ValueError(f"k must be at most {min(shape[-2:])} for the shape {shape}, not {count}")
    return count


def check_sides(shape: tuple[int, ...], b: Array) -> None:
    """As in NumPy, b is one vector (n,), or matrices (..., n, k) that broadcast against a."""
    shapes = f"their shapes are {shape} and {b.shape}"
    if not b.ndim or shape[-2:] != (b.shape[-2:][0],) * 2:
        raise ValueError(f"a must be square and b have as many rows, but {shapes}")
    check_stacks(shape, b.shape)


def check_stacks(of_a: tuple[int, ...], of_b: tuple[int, ...]) -> None:
    try:
        broadcast_shapes(of_a[:-2], of_b[:-2])
    except ValueError:
        raise ValueError(
            f"the stacks a and b must broadcast, but their shapes are {of_a} and {of_b}"
        ) from None
