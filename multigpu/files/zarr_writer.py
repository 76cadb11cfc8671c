"""Writing Zarr arrays: every chunk, with a checksum, and the metadata last.

Zarr encodes the chunks. They are stored here, since its own stores neither wait for the disk, nor
fail when their folder has gone.
"""

from __future__ import annotations

import asyncio
import json
import math
import os
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array
from multigpu.backend.select import to_host
from multigpu.files import chunking
from multigpu.files.blocks import Notes
from multigpu.files.folder import Draft
from multigpu.files.on_disk import not_shared
from multigpu.files.zarr_reader import ATTRIBUTE, CHECKSUM_BYTES, FORMAT
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.data.regions import Region


def evenly_chunked(x: Array) -> Array:
    """Zarr's chunks are all alike, and each must have one writer."""
    return x.rechunk(chunking.regular(x.chunks), method="tasks") if is_dask(x) and x.size else x


class ZarrTarget:
    """For an array that is `evenly_chunked`: the draft itself, or its member `name`."""

    def __init__(self, draft: Draft, x: Array, name: str = "") -> None:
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
            zarr_format=3,
        ).metadata
        self._folder.mkdir(exist_ok=True)

    def write(self, region: Region, block: Array, notes: Notes) -> None:
        import zarr

        def put(piece: Region) -> None:
            x = to_host(block[chunking.within(piece, region)]).astype(self._dtype, copy=False)
            encoded: dict[str, Any] = {}
            store = zarr.storage.StorePath(zarr.storage.MemoryStore(encoded))
            array = zarr.AsyncArray(self._metadata, store, {"write_empty_chunks": True})
            # Zarr's own loop has one thread for all, and in a notebook this thread's loop is busy.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, array.setitem(piece, x)).result()
            ((key, data),) = encoded.items()
            _put(self._draft, self._folder / key, data.as_numpy_array().data)

        chunking.in_threads(put, self._pieces(region))
        _put(self._draft, self._receipt(region), json.dumps(notes).encode())

    def finished(self, region: Region) -> Notes | None:
        size = math.prod(self._piece) * self._dtype.itemsize + CHECKSUM_BYTES
        try:
            notes = json.loads(self._receipt(region).read_bytes())
            for piece in self._pieces(region):
                index = tuple(s.start // step for s, step in zip(piece, self._piece, strict=True))
                if (self._folder / self._metadata.encode_chunk_key(index)).stat().st_size != size:
                    return None
        except (FileNotFoundError, ValueError):
            return None
        return notes

    def finish(self, description: Mapping[str, object]) -> None:
        fields = {**self._metadata.to_dict(), "attributes": _attributes(description)}
        _put(self._draft, self._folder / "zarr.json", json.dumps(fields, indent=2).encode())

    def _pieces(self, region: Region) -> list[Region]:
        return chunking.tiles(region, self._piece) if all(self._metadata.shape) else []

    def _receipt(self, region: Region) -> Path:
        return self._draft.scratch / ".".join(
            [f"done-{self._name}", *(str(s.start) for s in region)]
        )


def finish_group(draft: Draft, description: Mapping[str, object]) -> None:
    fields = {"zarr_format": 3, "node_type": "group", "attributes": _attributes(description)}
    _put(draft, draft.store / "zarr.json", json.dumps(fields, indent=2).encode())


def _attributes(description: Mapping[str, object]) -> dict[str, object]:
    return {ATTRIBUTE: {"format": FORMAT, **description}}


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
