"""An array in a file that any worker can read a region of, and the Dask array that does so."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from multigpu.backend.protocol import Array, Backend, DType
from multigpu.errors import FormatError
from multigpu.files.chunking import CHUNK_BYTES, Shape, grown
from multigpu.runtime.cluster.cluster import current_workers
from multigpu.runtime.cluster.plugin import run_task
from multigpu.runtime.data.regions import Region, shape_of, spans
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.monitoring.telemetry import Label, Work, named

MOST_BYTES = 2**46
_LARGEST_WHOLE_MATRIX = 2**30


class OnDisk(Protocol):
    shape: Shape
    dtype: DType
    """In this machine's byte order."""
    unit: Shape
    """Regions are best made of whole tiles of this shape."""
    column_major: bool

    def read(self, region: Region) -> Array:
        """On the host."""


class Stamp(NamedTuple):
    """A file as it was when it was loaded. Workers read it later, and on other hosts."""

    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def check(self) -> None:
        try:
            now = Stamp.of(self.path)
        except FileNotFoundError:
            raise not_shared(self.path) from None
        if now != self:
            raise FormatError(f"{self.path} has changed since it was loaded; load it again")


def not_shared(path: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{path} has been removed, or a worker cannot see it; use a disk that all workers share"
    )


def check_header(path: Path, shape: Shape, dtype: DType) -> None:
    if dtype.kind not in "biufc":
        raise FormatError(f"{path}: it holds {dtype}, not numbers; nothing is ever unpickled")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize > MOST_BYTES:
        raise FormatError(f"{path}: its header claims shape {shape}; the limit is 64 TiB")


def chunk_shape(file: OnDisk, most: int = CHUNK_BYTES, whole: Sequence[int] | None = None) -> Shape:
    """Of about `most` bytes, in runs that lie together. By default no matrix of a stack is cut."""
    ndim, itemsize = len(file.shape), file.dtype.itemsize
    if whole is None:
        small = math.prod(file.shape[-2:]) * itemsize <= _LARGEST_WHOLE_MATRIX
        whole = (-2, -1) if ndim > 2 and small else ()
    axes = range(ndim) if file.column_major else reversed(range(ndim))
    return grown(file.shape, file.unit, itemsize, axes, whole, most)


def lazily(file: OnDisk, chunks: Any) -> Array:
    """Each chunk is read by the worker that uses it, onto its device."""
    import dask.array as da

    chunks, ndim = da.core.normalize_chunks(chunks, file.shape, dtype=file.dtype), len(file.shape)
    team = current_workers()
    meta = (
        ClusterExecutor(team).meta(ndim, file.dtype) if team else np.empty((0,) * ndim, file.dtype)
    )
    task = partial(_read_chunk, Label.lazy("load"), file, [spans(sizes) for sizes in chunks])
    return da.map_blocks(task, chunks=chunks, meta=meta, name=f"load-{uuid.uuid4().hex}")


def _read_chunk(
    label: Label, file: OnDisk, edges: list[list[slice]], block_id: tuple[int, ...]
) -> Array:
    region = tuple(axis[i] for axis, i in zip(edges, block_id, strict=True))
    work = Work(bytes=math.prod(shape_of(region)) * file.dtype.itemsize)
    return run_task(label, work, _read, file, region)


@named("read")
def _read(backend: Backend, file: OnDisk, region: Region) -> Array:
    return backend.asarray(file.read(region))
