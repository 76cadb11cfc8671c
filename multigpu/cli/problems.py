"""The demo's problems. Each builds its data on the workers, and checks its own answer.

The functions of chunks use NumPy's names only, which CuPy's arrays answer to as well.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from distributed import wait

import multigpu as mg
from multigpu.backend.protocol import Array


class Problem(NamedTuple):
    title: str
    operation: str
    """The name under which its tasks appear in the telemetry."""
    amount: float
    unit: str
    solve: Callable[[], Array]
    """Returns once the workers have finished."""
    residual: Callable[[Array], float]


def _finished(x: Array) -> Array:
    x = x.persist()
    wait(x)
    return x


def _largest(x: Array) -> float:
    return float(mg.to_numpy(abs(x).max()))


def _covariances(times: Array, everywhere: Array) -> Array:
    """Columns of a squared-exponential kernel, with noise where the times coincide."""
    gap = np.asarray(everywhere, like=times)[:, None] - times
    return np.exp(-0.5 * gap**2) + 0.01 * (gap == 0)


def gaussian_process(n: int, workers: int) -> Problem:
    rng = np.random.default_rng(0)
    times = (np.arange(n) + rng.uniform(0, 0.9, n)) / 40
    observed = np.sin(times) + rng.normal(0, 0.1, n)
    width = min(1024, math.ceil(n / workers))
    placed = mg.asarray(times, chunks=width)
    shape = {"new_axis": 0, "chunks": ((n,), *placed.chunks), "meta": placed._meta[None]}
    kernel = mg.asarray(placed.map_blocks(_covariances, times, **shape))
    # A block is given so that every worker takes part, even where fewer would be faster.
    block = min(kernel.chunksize[1], math.ceil(n / (2 * workers)))

    def residual(weights: Array) -> float:
        fitted = mg.to_numpy((kernel * weights[:, None]).sum(axis=0))
        scale = _largest(kernel.sum(axis=0)) * _largest(weights) + np.abs(observed).max()
        return float(np.abs(fitted - observed).max() / scale)

    def solve() -> Array:
        return mg.solve(kernel, observed, assume_a="pos", block=block)

    title = f"Gaussian process: a fit to {n:,} points, by Cholesky"
    return Problem(title, "cholesky", n**3 / 3, "FLOP", solve, residual)


def _generators(seeds: Array, states: int) -> Array:
    """Rates between 0 and 1, with rows that sum to zero."""
    entries = np.arange(states**2, like=seeds).reshape(states, states)
    rates = np.sin(seeds[:, None, None] * (entries + 1.0)) ** 2
    return rates - rates.sum(axis=2, keepdims=True) * (entries % (states + 1) == 0)


def markov_chains(count: int, workers: int, states: int = 8) -> Problem:
    seeds = mg.asarray(np.arange(1.0, count + 1), chunks=math.ceil(count / (2 * workers)))
    chunks, meta = (*seeds.chunks, states, states), seeds._meta[:, None, None]
    q = _finished(seeds.map_blocks(_generators, states, new_axis=(1, 2), chunks=chunks, meta=meta))

    def residual(p: Array) -> float:
        """Rows must sum to 1, and the first chains must obey exp(Q) = exp(Q / 3)^3."""
        third = mg.expm(mg.to_numpy(q[:100]) / 3)
        mismatch = np.abs(mg.to_numpy(p[:100]) - third @ third @ third).max()
        return float(np.max([_largest(p.sum(axis=2) - 1), mismatch]))

    title = f"Markov chains: {count:,} transition matrices of {states} states, by expm"
    return Problem(title, "expm", count, "matrices", lambda: _finished(mg.expm(q)), residual)


def _sine_waves(modes: Array, n: int) -> Array:
    return np.sin(modes[:, None] * np.arange(1, n + 1, like=modes) * (np.pi / (n + 1)))


def heat_equation(rods: int, workers: int, n: int = 256, steps: int = 10) -> Problem:
    """Each rod starts as a sine wave, which every implicit step shrinks by a known factor."""
    r = 50.0  # the time step times the diffusivity, over the squared spacing
    modes = mg.asarray(1.0 + np.arange(rods) % 5, chunks=math.ceil(rods / workers))
    shape = {"new_axis": 1, "chunks": (*modes.chunks, n), "meta": modes._meta[:, None]}
    start = _finished(modes.map_blocks(_sine_waves, n, **shape))

    def solve() -> Array:
        u = start
        for _ in range(steps):
            u = mg.solve_tridiagonal(-r, 1 + 2 * r, -r, u)
        return _finished(u)

    def residual(u: Array) -> float:
        decay = (1 + 4 * r * np.sin(modes * (np.pi / (2 * n + 2))) ** 2) ** -steps
        return _largest(u - start * decay[:, None])

    title = f"Heat equation: {steps} implicit steps on {rods:,} rods of {n} points"
    return Problem(title, "solve_tridiagonal", steps * rods * n, "unknowns", solve, residual)
