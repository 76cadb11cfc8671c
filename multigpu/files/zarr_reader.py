"""Reading Zarr arrays, of format 2 or 3.

Zarr reads a missing chunk as fill values, which other programs rely on. Ours have every chunk, and
say so in their attributes, so there a missing one is damage. So is one that their manifest does not
list in that place.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import FormatError
from multigpu.files.chunking import whole_of
from multigpu.files.manifest import (
    ADVICE,
    CHECKSUM,
    IF_REWRITTEN,
    SEAL,
    Manifest,
    checksum_in,
    seal_of,
)
from multigpu.files.on_disk import Stamp, check_header
from multigpu.files.output import naming
from multigpu.files.packing import Packing
from multigpu.runtime.data.regions import Region, shape_of

ATTRIBUTE = "multigpu"
FORMAT = 2
METADATA = "zarr.json", ".zarray", ".zgroup"

_MOST_CHUNKS, _LARGEST_CHUNK = 2**26, 2**34


def metadata_of(path: Path) -> Path | None:
    return next((path / name for name in METADATA if (path / name).is_file()), None)


@contextmanager
def _blamed_on(path: Path, what: str) -> Iterator[None]:
    """Zarr and its codecs raise errors of any class for a damaged store."""
    try:
        with naming(path):
            yield
    except (FormatError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise FormatError(f"{path}: {what} ({type(error).__name__}: {error!s:.200})") from None


def open_node(path: Path) -> Any:
    """A `zarr.Array` or a `zarr.Group`."""
    import zarr  # which imports CuPy

    if not (metadata := metadata_of(path)):
        raise FormatError(f"{path}: it has no zarr.json, so it is unfinished, or not a Zarr folder")
    with _blamed_on(path, "its Zarr metadata is damaged"):
        fields = json.loads(metadata.read_bytes())
        codecs = [fields.get(name) for name in ("codecs", "filters", "compressor")]
        if "pickle" in str(codecs).lower():
            raise FormatError(f"{path}: its chunks are pickles; nothing is ever unpickled")
        return zarr.open(zarr.storage.LocalStore(path.resolve(), read_only=True), mode="r")


def description_of(path: Path, node: Any) -> dict[str, Any]:
    """What `save` recorded, or nothing for another program's store."""
    with _blamed_on(path, "its attributes are damaged"):
        if (ours := node.attrs.get(ATTRIBUTE)) is None:
            return {}
        if type(version := ours["format"]) is not int or version < 1:
            raise ValueError(f"the format version is {version!r}")
    if version > FORMAT:
        raise FormatError(
            f"{path} has format version {version}, and this multigpu reads up to {FORMAT}; "
            "upgrade multigpu"
        )
    if (version > 1 or SEAL in ours) and ours.get(SEAL) != seal_of(ours):
        raise FormatError(f"{path}: its attribute {ATTRIBUTE!r} is not what was saved; {ADVICE}")
    return ours


def manifest_of(path: Path, array: Any) -> Manifest | None:
    with _blamed_on(path, "its Zarr metadata is damaged"):
        return Manifest.of(path, array, description_of(path, array))


class ZarrFile:
    def __init__(self, path: Path, array: Any) -> None:
        if not hasattr(array, "shape"):
            members = sorted(member.name for member in path.iterdir() if metadata_of(member))
            raise FormatError(
                f"{path} is a Zarr group; load one of its arrays: {', '.join(members[:20])}"
            )
        self._array, self._path, self._stamp = array, path, _stamp(path)
        with _blamed_on(path, "its Zarr metadata is damaged"):
            self.shape, self.unit = tuple(array.shape), tuple(array.chunks)
            self._stored = tuple(array.shards or array.chunks)
            check_header(path, self.shape, array.dtype)
            self._packing = Packing(path, array)
            self.dtype, self.column_major = self._packing.dtype, False
            self._check_chunks()
            codecs = [codec["name"] for codec in array.metadata.to_dict().get("codecs", ())]
        self._complete, self._manifest = bool(description_of(path, array)), manifest_of(path, array)
        size = math.prod(self._stored) * array.dtype.itemsize + CHECKSUM.itemsize
        self._size = size if codecs == ["bytes", "crc32c"] else 0
        self._check_present(whole_of(self.shape))

    def _check_chunks(self) -> None:
        count = math.prod(-(-n // step) for n, step in zip(self.shape, self.unit, strict=True) if n)
        if count > _MOST_CHUNKS or math.prod(self.unit) * self.dtype.itemsize > _LARGEST_CHUNK:
            raise FormatError(
                f"{self._path}: it claims {count:,} chunks of shape {self.unit}; "
                f"the limits are {_MOST_CHUNKS:,} chunks, and 16 GiB for one"
            )

    def _check_present(self, region: Region) -> None:
        if not (self._complete and all(shape_of(region))):
            return
        along = [
            range(span.start // step, -(-span.stop // step))
            for span, step in zip(region, self._stored, strict=True)
        ]
        counts, listed = tuple(map(len, along)), self._manifest and self._manifest.checksums()
        for flat in range(math.prod(counts)):
            index = tuple(map(range.__getitem__, along, np.unravel_index(flat, counts)))
            key = self._array.metadata.encode_chunk_key(index)
            chunk = self._stamp.path.parent / key
            found = checksum_in(chunk, self._size) if self._size else None
            if found is None and (self._size or not chunk.is_file()):
                raise FormatError(f"{self._path}: chunk {key} is missing or truncated; {ADVICE}")
            if listed is not None and found != listed[index]:
                raise FormatError(
                    f"{self._path}: chunk {key} is damaged, or belongs to another place or save; "
                    f"{ADVICE}; {IF_REWRITTEN}"
                )

    def read(self, region: Region) -> Array:
        self._stamp.check()
        self._check_present(region)
        where = ", ".join(f"{span.start}:{span.stop}" for span in region)
        with _blamed_on(self._path, f"a chunk within [{where}] is damaged"):
            x = self._array[region] if all(shape_of(region)) else np.empty(shape_of(region))
        self._stamp.check()
        self._check_present(region)
        return self._packing.decode(x)


def _stamp(path: Path) -> Stamp:
    return Stamp.of(metadata_of(path.resolve()) or path)
