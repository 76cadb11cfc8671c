"""NumPy's .npy files. NumPy reads and writes the header, and each worker its own entries."""

from __future__ import annotations

import io
import math
import os
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array, DType
from multigpu.backend.select import to_host
from multigpu.errors import FormatError
from multigpu.files import formats, output
from multigpu.files.blocks import Notes
from multigpu.files.chunking import PIECE_BYTES, Shape, grown, in_threads, tiles, within
from multigpu.files.on_disk import Stamp, check_header, not_shared
from multigpu.files.strided import Strided
from multigpu.runtime.data.regions import Region, shape_of
from multigpu.runtime.monitoring.warning import warn

_LONGEST_HEADER = 2**14


class Header(NamedTuple):
    shape: Shape
    column_major: bool
    dtype: DType
    offset: int

    def pieces(self, region: Region) -> list[Region]:
        """Of a region, each as near to one run in the file as it can be."""
        shape = shape_of(region)
        axes = range(len(shape))[:: 1 if self.column_major else -1]
        tile = grown(shape, (1,) * len(shape), self.dtype.itemsize, axes, (), PIECE_BYTES)
        fitted = (n if t == s else t for n, t, s in zip(self.shape, tile, shape, strict=True))
        return tiles(region, tuple(fitted)) if all(shape) else []

    def as_rows(self, descriptor: int, region: Region, x: Array) -> tuple[Strided, Region, Array]:
        if self.column_major:
            return Strided(descriptor, self.offset, self.shape[::-1]), region[::-1], x.T
        return Strided(descriptor, self.offset, self.shape), region, x


def read_header(
    path: Path, file: IO[bytes], size: int, *, numbers: bool = True, more_may_follow: bool = False
) -> Header:
    """Of a file of `size` bytes, which is checked against what the header calls for."""
    start = io.BytesIO(file.read(_LONGEST_HEADER))
    try:
        if (version := np.lib.format.read_magic(start)) not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its version is {version}")
        npy = np.lib.format
        parse = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, column_major, dtype = parse(start)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        raise FormatError(f"{path}: not a .npy file ({str(error)[:200]})") from None
    if numbers:
        check_header(path, shape, dtype)
    if (promised := math.prod(shape) * dtype.itemsize) != (found := size - start.tell()):
        sizes = f"{path}: shape {shape} calls for {promised:,} bytes, but {found:,} follow"
        if found < promised or not more_may_follow:
            raise FormatError(f"{sizes}; it is {'truncated' if found < promised else 'damaged'}")
        warn(f"{sizes}, and the rest is not read; save one array in each file")
    return Header(tuple(map(int, shape)), column_major, dtype, start.tell())


class NpyFile:
    def __init__(self, path: Path) -> None:
        self._stamp = Stamp.of(path.resolve())
        with path.open("rb") as file:
            self._header = header = read_header(path, file, self._stamp.size, more_may_follow=True)
        self.shape, self.column_major = header.shape, header.column_major
        self.dtype, self.unit = header.dtype.newbyteorder("="), (1,) * len(header.shape)

    def read(self, region: Region) -> Array:
        out = np.empty(shape_of(region), self.dtype, "F" if self.column_major else "C")

        def fill(piece: Region) -> None:
            rows, where, part = self._header.as_rows(descriptor, piece, out[within(piece, region)])
            rows.read(where, part)
            if not self._header.dtype.isnative:
                part.byteswap(inplace=True)

        with output.naming(path := self._stamp.path), _opened(path, os.O_RDONLY) as descriptor:
            try:
                in_threads(fill, self._header.pieces(region))
            except EOFError:
                raise FormatError(f"{path} has been truncated; restore it") from None
        self._stamp.check()
        return out


@dataclass(frozen=True)
class NpyTarget:
    path: Path
    header: Header

    def write(self, region: Region, block: Array, notes: Notes) -> Notes:
        def put(piece: Region) -> None:
            x = to_host(block[within(piece, region)], pinned=True).astype(
                self.header.dtype, copy=False
            )
            x = np.asarray(x, order="F" if self.header.column_major else "C")
            rows, where, part = self.header.as_rows(descriptor, piece, x)
            rows.write(where, part)

        with _opened(self.path, os.O_WRONLY) as descriptor:
            in_threads(put, self.header.pieces(region))
            os.fsync(descriptor)
        return notes

    def finished(self, region: Region) -> Notes | None:
        return None


@contextmanager
def writing(path: Path, x: Array, *, overwrite: bool) -> Iterator[NpyTarget]:
    """A file for the chunks of `x`. It is column-major if they are block columns."""
    counts: Shape = getattr(x, "numblocks", ())
    column_major = len(counts) == 2 and counts[0] == 1 < counts[1]
    shape, dtype = tuple(map(int, x.shape)), x.dtype.newbyteorder("=")
    with output.writing(path, [formats.NPY], overwrite=overwrite) as file:
        fields = {"descr": dtype.str, "fortran_order": column_major, "shape": shape}
        np.lib.format.write_array_header_1_0(file, fields)
        header = Header(shape, column_major, dtype, file.tell())
        file.truncate(header.offset + x.size * dtype.itemsize)
        yield NpyTarget(Path(file.name).absolute(), header)


@contextmanager
def _opened(path: Path, mode: int) -> Iterator[int]:
    try:
        descriptor = os.open(path, mode)
    except FileNotFoundError:
        raise not_shared(path) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)
