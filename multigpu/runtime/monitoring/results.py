"""A Dask result's display in a notebook: where it lies, and what making it took."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Scheduler, futures_of

from multigpu.backend.protocol import Array
from multigpu.errors import WorkerLostError
from multigpu.runtime import dask_compat
from multigpu.runtime.cluster.workers import Workers
from multigpu.runtime.monitoring.activity import Operation, latest
from multigpu.runtime.monitoring.formatting import Facts, holdings, timing


def held_by_workers(team: Workers, futures: Sequence[Any]) -> dict[str, int]:
    """Return the bytes of these results on each worker, or nothing if there is no answer."""
    with suppress(WorkerLostError, OSError):
        return team.watchdog.ask_scheduler(_held, [future.key for future in futures])
    return {}


def _held(keys: list[Any], dask_scheduler: Scheduler) -> dict[str, int]:
    held = dask_compat.bytes_held(dask_scheduler, keys)
    return {f"worker {name}": held[name] for name in sorted(held, key=lambda n: (len(n), n))}


def with_display(array: Array, team: Workers) -> Array:
    """Attach our display to a Dask array. Arrays that are derived from it keep Dask's display."""
    if operation := latest.get():
        array._repr_mimebundle_ = partial(_bundle, weakref.ref(array), array.name, team, operation)
    return array


def _bundle(
    reference: weakref.ref[Array], name: str, team: Workers, operation: Operation, **options: object
) -> dict[str, str]:
    array = reference()
    if array is None or array.name != name:  # An assignment to its entries renames an array.
        return {}
    rows = {"shape": str(array.shape), "dtype": str(array.dtype), "chunks": str(array.npartitions)}
    rows |= holdings(held_by_workers(team, futures_of(array)))
    facts = Facts(
        f"Dask array from {operation.name}", rows | timing(operation.seconds, operation.flops)
    )
    return {"text/html": facts.html(), "text/plain": facts.text()}
