"""Writing Zarr arrays: every chunk, with a checksum, then the manifest, and the metadata last.

Zarr encodes the chunks. They are stored here, since its own stores neither wait for the disk, nor
fail when their folder has gone.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.files import chunking
from multigpu.files.blocks import Notes
from multigpu.files.folder import Draft
from multigpu.files.manifest import (
    CHECKSUM,
    MANIFEST,
    SEAL,
    Manifest,
    checksum_in,
    digest_of,
    grid_of,
    layout_of,
    seal_of,
)
from multigpu.files.on_disk import not_shared
from multigpu.files.zarr_reader import ATTRIBUTE, FORMAT
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.data.regions import Region

_CHECKSUMS = "checksums"
"""Among a chunk's notes: the index and the checksum of each piece in which it is stored."""


def evenly_chunked(x: Array) -> Array:
    """Zarr's chunks are all alike, and each must have one writer."""
    return x.rechunk(chunking.regular(x.chunks), method="tasks") if is_dask(x) and x.size else x


class ZarrTarget:
    """For an array that is `evenly_chunked`: the draft itself, or its member `name`.

    If the draft is a finished output that needs repair, `earlier` says which chunks it should hold.
    """

    def __init__(
        self, draft: Draft, x: Array, name: str = "", earlier: Manifest | None = None
    ) -> None:
        import zarr

        self._draft, self._name, self._folder = draft, name, draft.store / name
        self._dtype = x.dtype.newbyteorder("=")
        chunk = x.chunksize if is_dask(x) else x.shape
        self._piece = tuple(map(int, chunking.piece_of(chunk, x.shape, x.dtype.itemsize)))
        self._metadata = zarr.create_array(
            zarr.storage.MemoryStore(),
            shape=tuple(map(int, x.shape)),
            dtype=self._dtype,
            chunks=self._piece,
            compressors=[zarr.codecs.Crc32cCodec()],
            fill_value=np.nan if x.dtype.kind in "fc" else 0,
            chunk_key_encoding={"name": "default", "separator": "."},
            # xarray needs names, and in one group a name must always have the same length.
            dimension_names=[f"dim_{axis}_{size}" for axis, size in enumerate(x.shape)],
            zarr_format=3,
        ).metadata
        self._layout = layout_of(self._metadata)
        self._earlier = earlier if earlier and earlier.layout == self._layout else None
        self._folder.mkdir(exist_ok=True)

    def write(self, region: Region, block: Array, notes: Notes) -> Notes:
        import zarr

        def put(piece: Region) -> tuple[tuple[int, ...], int]:
            x = to_host(block[chunking.within(piece, region)], pinned=True).astype(
                self._dtype, copy=False
            )
            encoded: dict[str, Any] = {}
            store = zarr.storage.StorePath(zarr.storage.MemoryStore(encoded))
            array = zarr.AsyncArray(self._metadata, store, {"write_empty_chunks": True})
            # Zarr's own loop has one thread for all, and in a notebook this thread's loop is busy.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, array.setitem(piece, x)).result()
            ((key, buffer),) = encoded.items()
            _put(self._draft, self._folder / key, data := buffer.as_numpy_array().data)
            return self._index(piece), int.from_bytes(data[-CHECKSUM.itemsize :], "little")

        notes = {**notes, _CHECKSUMS: chunking.in_threads(put, self._pieces(region))}
        if self._draft.job:
            receipt = {"notes": notes, SEAL: self._receipt_seal(region, notes)}
            _put(self._draft, self._receipt(region), json.dumps(receipt).encode())
        return notes

    def finished(self, region: Region) -> Notes | None:
        """Every byte is read back, and must be what this job wrote to this place."""
        import zarr

        if (notes := self._recorded(region)) is None:
            return None
        size = math.prod(self._piece) * self._dtype.itemsize + CHECKSUM.itemsize
        for index, checksum in notes[_CHECKSUMS]:
            chunk = self._folder / self._metadata.encode_chunk_key(tuple(index))
            if checksum_in(chunk, size) != checksum:
                return None
        store = zarr.storage.StorePath(zarr.storage.LocalStore(self._folder, read_only=True))
        array = zarr.Array(zarr.AsyncArray(self._metadata, store))
        try:
            chunking.in_threads(lambda piece: array[piece].size, self._pieces(region))
        except ValueError:  # The contents do not have their checksum.
            return None
        return notes

    def finish(self, notes: Sequence[Notes], **facts: object) -> str:
        """Take the notes of all the chunks, and return the seal of the array's description."""
        checksums = np.zeros(grid_of(self._layout), CHECKSUM)
        for note in notes:
            for index, checksum in note[_CHECKSUMS]:
                checksums[tuple(index)] = checksum
        digest = hashlib.sha256(listed := checksums.tobytes()).hexdigest()
        ours = _described(kind="array", layout=self._layout, manifest=digest, **facts)
        if not (self._earlier and self._earlier.digest == digest):
            fields = {**self._metadata.to_dict(), "attributes": {ATTRIBUTE: ours}}
            _put(self._draft, self._folder / MANIFEST, listed)
            _put(self._draft, self._folder / "zarr.json", json.dumps(fields, indent=2).encode())
        return ours[SEAL]

    def _recorded(self, region: Region) -> Notes | None:
        if self._earlier:
            listed, indices = self._earlier.checksums(), map(self._index, self._pieces(region))
            return {_CHECKSUMS: [(index, int(listed[index])) for index in indices]}
        try:
            receipt = json.loads(self._receipt(region).read_bytes())
            notes = receipt["notes"]
            return notes if receipt[SEAL] == self._receipt_seal(region, notes) else None
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def _pieces(self, region: Region) -> list[Region]:
        return chunking.tiles(region, self._piece) if all(self._metadata.shape) else []

    def _index(self, piece: Region) -> tuple[int, ...]:
        return tuple(int(s.start // step) for s, step in zip(piece, self._piece, strict=True))

    def _receipt(self, region: Region) -> Path:
        return self._draft.scratch / ".".join(
            [f"done-{self._name}", *(str(s.start) for s in region)]
        )

    def _receipt_seal(self, region: Region, notes: Notes) -> str:
        return digest_of(
            [self._draft.job, self._layout, list(map(self._index, self._pieces(region))), notes]
        )


def finish_group(draft: Draft, description: Mapping[str, object]) -> None:
    attributes = {ATTRIBUTE: _described(**description)}
    fields = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    _put(draft, draft.store / "zarr.json", json.dumps(fields, indent=2).encode())


def _described(**facts: object) -> dict[str, Any]:
    description = {"format": FORMAT, **facts}
    return {**description, SEAL: seal_of(description)}


def _put(draft: Draft, path: Path, data: bytes | memoryview) -> None:
    partial = draft.scratch / uuid.uuid4().hex
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except FileNotFoundError:
        raise not_shared(draft.store) from None
