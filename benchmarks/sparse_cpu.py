"""The conjugate gradient method on CPU workers, beside SciPy's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import scipy.sparse.linalg
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import multigpu as mg
from benchmarks.cpu import processor
from benchmarks.harness import measure, row
from benchmarks.sparse import first, iterate, poisson, residual, side_for


def device() -> str:
    return f"{CPU_COUNT} cores of {processor()}"


def through_dask() -> Iterator[dict]:
    """SciPy runs with and without BLAS's threads, and the faster counts."""
    m = poisson(500, 2)
    b, peers = side_for(m), []
    error, theirs = (
        partial(residual, m, b),
        partial(first, scipy.sparse.linalg.cg, m, b, maxiter=200),
    )
    for threads in (1, None):
        with threadpool_limits(threads):
            peers.append(measure(theirs, error, repeats=3))
    with mg.start(2, backend="cpu"):
        ours = partial(iterate, mg.sparse.asarray(m), mg.asarray(b), "cg", 200)
        timing = measure(ours, error, repeats=5)
    peer = min(peers, key=lambda peer: peer.median)
    yield row("cg, 500², 200 iterations, 2 CPU workers", timing, "SciPy's cg", peer)
