"""Refusing wrong shapes, before any work starts."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from multigpu.backend.protocol import Array
from multigpu.runtime.data.operands import as_operand, positive_integer
from multigpu.sparse.matrix import csr


def check_shape(shape: tuple[int, ...], name: str) -> tuple[int, int]:
    """Return the shape as that of a matrix, in which a vector is one column."""
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must be a matrix or a vector, not of shape {shape}")
    return int(shape[0]), int(shape[1]) if shape[1:] else 1


def given_shape(shape: Any) -> tuple[int, int] | None:
    if shape is None:
        return None
    sizes = tuple(shape) if isinstance(shape, tuple | list) else ()
    if len(sizes) != 2 or not all(isinstance(n, Integral) and 0 <= int(n) < 2**63 for n in sizes):
        raise ValueError(f"shape must be two integers that are not negative, not {shape!r}")
    return int(sizes[0]), int(sizes[1])


def check_blocksize(blocksize: Any) -> csr.Blocksize | None:
    if blocksize is None:
        return None
    sides = tuple(blocksize) if isinstance(blocksize, tuple | list) else (blocksize,) * 2
    if len(sides) != 2:
        raise ValueError(f"blocksize must be a positive integer or two, not {blocksize!r}")
    r, c = (positive_integer("blocksize", side) for side in sides)
    return None if r == c == 1 else (r, c)


def shape_of(m: Any) -> tuple[int, int]:
    return check_shape(m.shape, "the operand")


def dense_like(shape: tuple[int, int], x: Any, name: str) -> Array:
    x = as_operand(x, name)
    if x.shape != shape and (*x.shape, 1) != shape:
        raise ValueError(f"{name} must have the sparse one's shape {shape}, not {x.shape}")
    return x


def sides(shape: tuple[int, ...], b: Any, name: str) -> Array:
    """Return `b` as a dense vector or matrix, which must have as many rows as `shape`."""
    b = as_operand(b, name)
    if b.ndim not in (1, 2) or b.shape[0] != shape[0]:
        raise ValueError(
            f"{name} must be a vector or a matrix with as many rows as the sparse matrix, "
            f"but their shapes are {b.shape} and {shape}"
        )
    return b


def check_product(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if not (left and right) or left[-1] != right[-2:][0]:
        raise ValueError(
            "the left operand must have as many columns as the right has rows, "
            f"but their shapes are {left} and {right}"
        )
