"""The memory that Slurm, Kubernetes or a container allows this process.

psutil reports the whole host's. Dask reads only the topmost cgroup, and a Slurm job's lies deeper.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Version(NamedTuple):
    folder: str
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]
    """The entries of `memory.stat` that the kernel gives up before it kills a process."""


_V1 = _Version(
    "memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Version(
    "", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)


def _limits() -> Iterator[tuple[int, Path, _Version]]:
    """Yield each limit below the host's memory, on this process's cgroup or on one above it."""
    lines, total = [], psutil.virtual_memory().total
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        version, own = _V1 if controllers else _V2, PurePosixPath(name.lstrip("/"))
        # A container may have its own cgroup mounted as the top, with none of the folders below.
        for group in (own, *own.parents):
            folder = _MOUNT / version.folder / group
            for file in version.limits:
                with suppress(OSError, ValueError):  # Without a limit, the file reads "max".
                    if (limit := int((folder / file).read_text())) < total:
                        yield limit, folder, version


def memory_limit() -> int | None:
    """Return the bytes that this process and the rest of its job may use, if they are limited."""
    return min((limit for limit, _, _ in _limits()), default=None)


def available_memory() -> int:
    """Return the bytes that this process can still take, on its host and within its cgroups."""
    free = psutil.virtual_memory().available
    for limit, folder, version in _limits():
        used = 0
        with suppress(OSError):
            used = int((folder / version.usage).read_text())
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= sum(int(counts.get(name, 0)) for name in version.cache)
        free = min(free, max(0, limit - used))
    return free
