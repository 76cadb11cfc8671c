"""What Dask adds to the batched functions: 16 GiB of operands in 8 chunks, on one worker."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy
from distributed import wait

import multigpu as mg
from benchmarks import banded, expm
from benchmarks.harness import free_gpu_memory, measure, row
from tests.support import precise_expm, relative_error

CHUNKS = 8


def _stack(operand: int, block_id: tuple[int, ...]) -> Any:
    return expm.stack(16, "float64", 2**31, seed=block_id[0])


def _diagonal(operand: int, block_id: tuple[int, ...]) -> Any:
    return banded.diagonal((2**18, 256), 4 * block_id[0] + operand, 4 * (operand == 1))


def _expm_error(operands: list[Any], result: Any) -> float:
    return relative_error(result[-8:], precise_expm(mg.to_numpy(operands[0][-8:])))


def _tridiagonal_error(operands: list[Any], x: Any) -> float:
    dl, d, du, b, x = (cupy.asarray(mg.to_numpy(v[-64:])) for v in (*operands, x))
    dl[:, 0] = du[:, -1] = 0
    return banded.backward_error([dl, d, du, b], x, 1)


def _compare(
    title: str, function: Callable, make: Callable, count: int, shape: tuple, error: Callable
) -> Callable[[], dict]:
    """Times the call in process, and returns the function that times it on the cluster."""
    import dask.array as da

    local = [cupy.concatenate([make(k, (i,)) for i in range(CHUNKS)]) for k in range(count)]
    peer = measure(lambda: function(*local), lambda x: error(local, x), repeats=7)
    local.clear()
    free_gpu_memory()

    def on_cluster() -> dict:
        chunks, meta = ((shape[0],) * CHUNKS, *shape[1:]), cupy.empty((0,) * len(shape))
        placed = [
            mg.asarray(da.map_blocks(make, k, chunks=chunks, meta=meta)) for k in range(count)
        ]

        def run() -> Any:
            result = function(*placed).persist()
            wait(result)
            return result

        # The pause lets the scheduler forget the last result, which has the same keys.
        ours = measure(run, lambda x: error(placed, x), repeats=7, before=lambda: time.sleep(0.3))
        note = f"{(ours.median - peer.median) * 1e3:+.0f} ms"
        return row(title, ours, "itself in process", peer, note=note)

    return on_cluster


def through_dask() -> Iterator[dict]:
    cases = [
        _compare("expm, 16×16", mg.expm, _stack, 1, (2**20, 16, 16), _expm_error),
        _compare(
            "tridiagonal, n=256",
            mg.solve_tridiagonal,
            _diagonal,
            4,
            (2**18, 256),
            _tridiagonal_error,
        ),
    ]
    with mg.start(1, backend="cuda"):
        for case in cases:
            yield case()
            time.sleep(0.3)
