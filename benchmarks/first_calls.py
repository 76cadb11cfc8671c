"""The first call of each routine on small input: in a new process, with an empty kernel cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
import scipy.sparse

import multigpu as mg
from benchmarks import growth_cases
from benchmarks.harness import Timing, row, wait_for_gpu
from benchmarks.stacks import ROUTINES, operands


def _of_stack(name: str, n: int, dtype: str) -> Callable[[Any], Callable[[], Any]]:
    return lambda _: partial(getattr(mg, name), *operands(ROUTINES[name], n, dtype, 64))


CASES = {**growth_cases.DENSE, **growth_cases.BATCHED, **growth_cases.SPARSE, **growth_cases.EXACT}
CASES.update(
    (f"{name}, a {dtype} stack of {n}×{n}", _of_stack(name, n, dtype))
    for name in ROUTINES
    for n, dtype in ((16, "float64"), (32, "complex128"), (64, "complex128"))
)
LISTED = 10
_CORES_EACH = 2


@dataclass
class OnGpu(growth_cases.Operands):
    def cut(self, x: np.ndarray, *, both_ways: bool = False) -> Any:
        return cupy.asarray(x)

    def band(self) -> Any:
        return cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(self._on_host().band()))

    def sparse(self) -> Any:
        return cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(self._on_host().sparse()))

    def _on_host(self) -> growth_cases.Operands:
        return growth_cases.Operands(self.folder, self.scale)


def first_call(name: str) -> tuple[float, list[tuple[str, float]]]:
    """Return the call's seconds, and those of each program that it compiled."""
    compiled, compile_ = [], cupy.cuda.compiler._NVRTCProgram.compile

    def timed(program: Any, *args: Any, **options: Any) -> Any:
        start, result = time.perf_counter(), compile_(program, *args, **options)
        kernel = program.src.rpartition("__global__")[2].partition("(")[0].split()[-1:]
        compiled.append(("".join(kernel), round(time.perf_counter() - start, 2)))
        return result

    with tempfile.TemporaryDirectory() as folder:
        call = CASES[name](OnGpu(Path(folder), scale=0.1))
        wait_for_gpu()
        cupy.cuda.compiler._NVRTCProgram.compile = timed
        start = time.perf_counter()
        call()
        wait_for_gpu()
        return time.perf_counter() - start, compiled


def in_process() -> Iterator[dict]:
    # The libraries read these as they are imported, which the server does afresh.
    os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUDA_CACHE_DISABLE="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(max(1, os.cpu_count() // _CORES_EACH), maxtasksperchild=1) as pool:
        found = dict(zip(CASES, pool.map(first_call, CASES, chunksize=1), strict=True))
    del os.environ["CUPY_CACHE_IN_MEMORY"], os.environ["CUDA_CACHE_DISABLE"]
    for i, name in enumerate(sorted(found, key=lambda name: -found[name][0])):
        seconds, compiled = found[name]
        note = f"{len(compiled)} programs compile in {sum(each for _, each in compiled):.1f} s"
        yield row(name, Timing([seconds]), None, None, note=note, unlisted=i >= LISTED)
