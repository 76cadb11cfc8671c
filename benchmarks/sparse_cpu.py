"""The conjugate gradient method on CPU workers, beside SciPy's and PyAMG's."""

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


def iterations() -> Iterator[dict]:
    """CG's iterations with multigrid, to a relative residual of 1e-8."""
    import pyamg

    for side in (100, 200):
        m, history = poisson(side, 3), []
        b, cells = side_for(m), {"Poisson": f"{side}³"}
        for workers in (1, 4):
            with mg.start(workers, backend="cpu", memory_limit=0):
                a = mg.sparse.asarray(m)
                s = mg.sparse.solve(a, b, preconditioner=mg.sparse.amg(a))
                cells[f"on {workers}"] = f"{s.iterations}, to {residual(m, b, s.x):.0e}"
        x = pyamg.smoothed_aggregation_solver(m).solve(b, tol=1e-8, accel="cg", residuals=history)
        cells["PyAMG"] = f"{len(history) - 1}, to {residual(m, b, x):.0e}"
        print(cells)
        yield {"cells": cells}
