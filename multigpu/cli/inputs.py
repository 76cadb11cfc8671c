"""A command's input files as arrays."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import scipy.sparse

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.files import formats
from multigpu.files.chunking import CHUNK_BYTES
from multigpu.files.factors import SavedFactor
from multigpu.files.loading import opened
from multigpu.files.npy import NpyFile
from multigpu.files.on_disk import chunk_shape, lazily
from multigpu.files.zarr_reader import ZarrFile


def read(
    path: Path,
    arguments: Namespace,
    *,
    whole: Callable[[int], Sequence[int]] = lambda ndim: (),
    exact: bool = False,
) -> Any:
    """As `mg.load`. `whole` gives, from the number of axes, those that no chunk may cut."""
    found = opened(path, decimal=arguments.decimal, exact=exact)
    if isinstance(found, SavedFactor):
        raise ValueError(f"{path} holds a saved {found.kind} factor; give the matrix itself")
    if isinstance(found, NpyFile | ZarrFile):
        most = getattr(arguments, "chunk_size", CHUNK_BYTES)
        return lazily(found, chunk_shape(found, most, whole(len(found.shape))))
    return found


def matrix(path: Path, arguments: Namespace, *, square: bool) -> Any:
    """Read one matrix that has rows and columns."""
    a = read(path, arguments)
    if a.ndim != 2 or not all(a.shape) or (square and a.shape[0] != a.shape[1]):
        kind = "square matrix" if square else "matrix"
        raise ValueError(f"{path} must hold one {kind} that is not empty, not the shape {a.shape}")
    return a


def right_hand_sides(path: Path, arguments: Namespace, rows: int) -> Array:
    """Read B, for a matrix with so many rows."""
    b = dense(read(path, arguments), path)
    if is_vector_as_text(b, path) and len(b) == 1 != rows:
        b = b[0]
    if b.ndim > 2:
        raise ValueError(f"B must be a vector or a matrix, not of shape {b.shape}")
    return b


def dense(x: Any, path: Path) -> Array:
    if not scipy.sparse.issparse(x):
        return x
    needed, free = math.prod(x.shape) * x.dtype.itemsize, CPU.memory().free
    if needed > free:
        raise mg.OutOfMemoryError(needed, free, f"the host, for {path} as a dense matrix,")
    return x.toarray()


def is_vector_as_text(x: Array, path: Path) -> bool:
    """Text holds a vector as a row or a column."""
    return formats.ending_of(path) in (*formats.TABLES, *formats.MATRIX_MARKET) and 1 in x.shape
