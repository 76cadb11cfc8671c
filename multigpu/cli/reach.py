"""Passing a file through the client, when the workers of another host do not have it."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU
from multigpu.cli.job import warn
from multigpu.files.chunking import whole_of
from multigpu.files.loading import opened
from multigpu.files.on_disk import Stamp
from multigpu.runtime.cluster.cluster import workers_for
from multigpu.runtime.data.operands import is_dask


def readable(x: Array, path: Path, cluster: mg.Cluster) -> Array:
    """`x` is what `inputs.read` gave for `path`."""
    if not is_dask(x) or _is_shared(path, cluster, os.R_OK):
        return x
    _through_the_client(x, path)
    return opened(path).read(whole_of(x.shape))


def writable(x: Array, path: Path | None, cluster: mg.Cluster) -> Array:
    if path is None:
        return x
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".partial") as probe:
        if _is_shared(Path(probe.name), cluster, os.W_OK):
            return x
    _through_the_client(x, path)
    return mg.to_numpy(x)


def _is_shared(path: Path, cluster: mg.Cluster, mode: int) -> bool:
    stamp = Stamp.of(path.resolve())
    answers = workers_for(cluster, "solve").run_where_possible(_sees, stamp, mode)
    return all(answer.value for answer in answers.values())


def _sees(stamp: Stamp, mode: int) -> bool:
    return os.access(stamp.path, mode) and Stamp.of(stamp.path) == stamp


def _through_the_client(x: Array, path: Path) -> None:
    if x.nbytes > (free := CPU.memory().free):
        raise mg.OutOfMemoryError(x.nbytes, free, f"the host, for {path}, which the workers lack,")
    warn(f"the workers cannot reach {path}, so it passes through this process")
