"""A GPU kernel that stands in for a collective: it holds multiprocessors, fills, and waits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np

from multigpu.backend.protocol import Array

_MOST_BUFFERS = 64
_SOURCE = r"""
struct Buffers { double* start[MOST]; long long size[MOST]; };

__device__ unsigned long long now() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ unsigned mixed(unsigned h) {
  h = (h ^ h >> 16) * 0x7feb352du;
  return (h ^ h >> 15) * 0x846ca68bu;
}

extern "C" __global__ void __launch_bounds__(1024)
stand_in(const __grid_constant__ Buffers buffers, int count, int seed, long long nanoseconds) {
  const unsigned long long end = now() + nanoseconds;
  for (int b = 0; b < count; ++b) {
    double* const out = buffers.start[b];
    const long long size = buffers.size[b];
    const unsigned key = mixed((unsigned)seed * MOST + b);
    for (long long i = blockIdx.x * 1024 + threadIdx.x; i < size; i += gridDim.x * 1024)
      out[i] = (int)mixed(mixed((unsigned)i) + key) * (1e-3 / 2147483648.0);
  }
  if (threadIdx.x == 0)
    while (now() < end) {}
}
""".replace("MOST", str(_MOST_BUFFERS))
_TABLE = np.dtype(f"V{16 * _MOST_BUFFERS}")
_seeds = itertools.count(1)


@cache
def _kernel() -> tuple[Any, int]:
    """Each CTA takes all the shared memory, so that no product runs on its multiprocessor."""
    kernel = cupy.RawKernel(_SOURCE, "stand_in")
    shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    kernel.max_dynamic_shared_size_bytes = shared
    return kernel, shared


def wait(seconds: float, ctas: int, filled: Sequence[Array] = ()) -> None:
    """Those of the contiguous arrays `filled` that are float64 get random entries below 0.001."""
    (kernel, shared), table = _kernel(), np.zeros((2, _MOST_BUFFERS), np.int64)
    filled = [x for x in filled if x.dtype == np.float64]
    for i, x in enumerate(filled):
        table[0, i], table[1, i] = x.data.ptr, x.size
    numbers = np.int32(len(filled)), np.int32(next(_seeds)), np.int64(round(seconds * 1e9))
    kernel((ctas,), (1024,), (np.frombuffer(table.tobytes(), _TABLE), *numbers), shared_mem=shared)


def noise(rows: int, columns: int) -> Array:
    """Return a column-major matrix of small random entries, since zeros would draw less power."""
    wait(0, 128, [x := cupy.empty((rows, columns), np.float64, order="F")])
    return x


def made_definite(a: Array) -> Array:
    """With a unit diagonal, such noise is positive definite, and harmless as a triangle."""
    a.diagonal().fill(1.0)
    return a
