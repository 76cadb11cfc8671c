"""Whole sparse solves to a true residual of 1e-8: multigrid, colours, and many right-hand sides."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row
from benchmarks.sparse import poisson, residual, side_for


def jumping(side: int, cells: int = 10) -> Any:
    """Diffusion in a cube of cells³ boxes, each with a coefficient of 1 or 10⁶ at random."""
    boxes = 1e6 ** np.random.default_rng(0).integers(2, size=(cells,) * 3)
    c = np.kron(boxes, np.ones((side // cells,) * 3))
    diagonal, bands, offsets = np.zeros(c.shape), [], []
    for axis in range(3):
        own, sums = np.moveaxis(c, axis, 0), np.moveaxis(diagonal, axis, 0)
        faces = np.concatenate([own[:1], 2 / (1 / own[1:] + 1 / own[:-1]), own[-1:]])
        sums += faces[1:] + faces[:-1]
        faces[-1], stride = 0, side ** (2 - axis)
        bands += [-np.moveaxis(faces[1:], 0, axis).ravel()[:-stride]] * 2
        offsets += [stride, -stride]
    return scipy.sparse.diags_array([diagonal.ravel(), *bands], offsets=[0, *offsets], format="csr")


class Problem:
    def __init__(self, m: Any) -> None:
        import cupy
        from cupyx.scipy.sparse import csr_matrix

        free_gpu_memory()
        self.a, self.b = csr_matrix(scipy.sparse.csr_matrix(m)), cupy.asarray(b := side_for(m))
        self.error, self.iterations = partial(residual, m, b), 0

    def timed(self, make: Callable[[Any], Any] = lambda a: None, repeats: int = 3) -> Timing:
        def run() -> Any:
            s = mg.sparse.solve(self.a, self.b, preconditioner=make(self.a))
            self.iterations = s.iterations
            return s.x

        return measure(run, self.error, repeats=repeats)

    def by_cupy(self) -> Timing:
        from cupyx.scipy.sparse.linalg import cg

        cg(self.a, self.b, maxiter=2)
        return measure(lambda: cg(self.a, self.b, rtol=1e-8)[0], self.error, repeats=1, warmed=True)

    def memory(self) -> str:
        import cupy

        a = mg.sparse.asarray(self.a)
        free_gpu_memory()
        pool, size = cupy.get_default_memory_pool(), 12 * self.a.nnz + 4 * len(self.b)
        used, total = pool.used_bytes(), pool.total_bytes()
        with mg.sparse.amg(a):
            kept, peak = (pool.used_bytes() - used) / size, (pool.total_bytes() - total) / size
        return f"keeps {kept:.1f}× the matrix beside it, and the pool grows by {peak:.1f}×"


def _beside_cupy(side: int) -> Iterator[dict]:
    problem = Problem(poisson(side, 3))
    theirs, ours = problem.by_cupy(), problem.timed(mg.sparse.amg)
    note = f"{problem.iterations} iterations; {problem.memory()}"
    yield row(f"amg and cg, {side}³", ours, "CuPy's cg", theirs, note=note)
    with mg.sparse.amg(problem.a) as kept:
        yield row(
            f"cg with a kept amg, {side}³", problem.timed(lambda _: kept), "CuPy's cg", theirs
        )


def _with_jumps(side: int) -> Iterator[dict]:
    problem = Problem(jumping(side))
    theirs, count = problem.timed(mg.sparse.jacobi, repeats=1), problem.iterations
    ours = problem.timed(mg.sparse.amg)
    note = f"{problem.iterations} iterations, and the peer {count}"
    yield row(f"amg and cg, jumps of 10⁶, {side}³", ours, "our Jacobi and cg", theirs, note=note)


def _beside_plain(side: int) -> Iterator[dict]:
    import cupy

    problem = Problem(poisson(side, 3))
    plain, count = problem.timed(), problem.iterations
    with mg.sparse.ic0(problem.a, ordering="color") as kept:
        ours = problem.timed(lambda _: kept)
    note = f"{problem.iterations} iterations, and the peer {count}"
    yield row(f"cg with a kept ic0 by colour, {side}³", ours, "our plain cg", plain, note=note)

    a, b = problem.a, cupy.random.default_rng(0).standard_normal((side**3, 16))
    columns = b.T.copy()

    def worst(x: Any) -> float:
        return (cupy.linalg.norm(b - a @ x, axis=0) / cupy.linalg.norm(b, axis=0)).max()

    def one_by_one() -> Any:
        return cupy.stack([mg.sparse.solve(a, column).x for column in columns], axis=1)

    ours = measure(lambda: mg.sparse.solve(a, b).x, worst, repeats=1)
    theirs = measure(one_by_one, worst, repeats=1, warmed=True)
    yield row(f"cg, 16 right-hand sides, {side}³", ours, "16 of our solves", theirs)


def in_process() -> Iterator[dict]:
    yield from _beside_cupy(139)
    yield from _beside_cupy(300)
    yield from _with_jumps(200)
    yield from _beside_plain(200)
