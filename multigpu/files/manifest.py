"""What ties each piece of a saved array to its save and its place. docs/files.md has the format.

A chunk ends in its own CRC-32C, which Zarr checks. The manifest lists those of all the chunks, the
array's description holds the manifest's digest, and a factor's holds the seals of its arrays'.
All of them follow from the contents, so equal saves have equal bytes.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.errors import FormatError
from multigpu.files.on_disk import Stamp

MANIFEST = "multigpu.crc32c"
CHECKSUM = np.dtype("<u4")
SEAL = "seal"

ADVICE = "copy the folder again, or compute it again"
IF_REWRITTEN = (
    "if another program has rewritten it on purpose, "
    f"remove its attribute 'multigpu' and any file {MANIFEST}"
)


def digest_of(value: object) -> str:
    """Return the SHA-256 of a JSON value, however that was laid out."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def seal_of(description: Mapping[str, object]) -> str:
    return digest_of({name: value for name, value in description.items() if name != SEAL})


def layout_of(metadata: Any) -> dict[str, Any]:
    """Return all that decides, in the metadata of a Zarr 3 array, what a chunk's bytes mean."""
    fields = metadata.to_dict()
    return {
        "shape": list(fields["shape"]),
        "data_type": fields["data_type"],
        "chunk_shape": list(fields["chunk_grid"]["configuration"]["chunk_shape"]),
        "codecs": [codec["name"] for codec in fields["codecs"]],
        "endian": fields["codecs"][0].get("configuration", {}).get("endian", "little"),
    }


def checksum_in(chunk: Path, size: int) -> int | None:
    """Return the checksum that a chunk's file ends in, unless it is missing or of another size."""
    try:
        with chunk.open("rb", buffering=0) as file:
            file.seek(size - CHECKSUM.itemsize)
            end = file.read(CHECKSUM.itemsize + 1)
    except (FileNotFoundError, IsADirectoryError):
        return None
    return int.from_bytes(end, "little") if len(end) == CHECKSUM.itemsize else None


class Manifest(NamedTuple):
    """A task carries only this, since the list grows with the array. A process reads that once."""

    stamp: Stamp
    digest: str
    layout: dict[str, Any]

    @classmethod
    def of(cls, path: Path, array: Any, description: Mapping[str, Any]) -> Manifest | None:
        """Check it against a `zarr.Array`. Format 1 and other programs' arrays have none."""
        file = path.resolve() / MANIFEST
        if description.get("format", 1) == 1:
            if not file.exists():
                return None
        elif not file.is_file():
            raise FormatError(f"{path}: {MANIFEST} is missing; {ADVICE}; {IF_REWRITTEN}")
        elif array.metadata.zarr_format == 3 and (
            (layout := layout_of(array.metadata)) == description.get("layout")
        ):
            _read(stamp := Stamp.of(file), description["manifest"])
            return cls(stamp, description["manifest"], layout)
        raise FormatError(f"{path}: its metadata is not what was saved; {ADVICE}; {IF_REWRITTEN}")

    def checksums(self) -> Array:
        """Return the checksum of each chunk, in an array of the shape of the chunk grid."""
        self.stamp.check()
        return _remembered(self.stamp, self.digest).reshape(grid_of(self.layout))


def grid_of(layout: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the number of chunks along each axis."""
    sizes = zip(layout["shape"], layout["chunk_shape"], strict=True)
    return tuple(-(-size // step) for size, step in sizes)


def _read(stamp: Stamp, digest: str) -> Array:
    if hashlib.sha256(data := stamp.path.read_bytes()).hexdigest() != digest:
        raise FormatError(
            f"{stamp.path} is damaged, or it and zarr.json come from different saves; {ADVICE}"
        )
    return np.frombuffer(data, CHECKSUM)


_remembered = lru_cache(maxsize=8)(_read)
