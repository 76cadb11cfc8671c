"""A job from each family of operation, on inputs that Dask can make again, and its right answer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

import multigpu as mg
from benchmarks.sparse import poisson

N, BLOCK = 96, 24


class Job(NamedTuple):
    call: Callable[..., Any]
    """One public function, of the operands once they are on the workers."""
    operands: tuple[Any, ...]
    expected: Any

    def placed(self) -> list[Any]:
        return [
            mg.sparse.asarray(x)
            if scipy.sparse.issparse(x)
            else mg.asarray(da.from_array(x, (-(-len(x) // 4), *x.shape[1:])))
            for x in self.operands
        ]

    def is_right(self, x: Any) -> bool:
        if self.expected.dtype == object:
            return np.array_equal(x, self.expected)
        error = abs(x - self.expected).max() if x.shape == self.expected.shape else np.inf
        return error <= 1e-9 * abs(self.expected).max()


def on_host(x: Any) -> Any:
    if isinstance(x, mg.sparse.SparseArray):
        return x.to_scipy().toarray()
    return x if isinstance(x, np.ndarray) else mg.to_numpy(x)


def jobs(folder: Path) -> dict[str, Job]:
    rng = np.random.default_rng(0)
    g, b, tall = (
        rng.standard_normal((N, N)),
        rng.standard_normal(N),
        rng.standard_normal((8 * N, 8)),
    )
    symmetric, definite, small = g + g.T, g @ g.T + N * np.eye(N), g[:32, :32]
    stack, digits = rng.standard_normal((400, 8, 8)), rng.integers(-9, 10, (30, 40))
    m, side = poisson(30, 2), rng.standard_normal(900)
    band = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(N, N)).toarray()

    def solved(a: Any, **options: Any) -> Job:
        return Job(lambda a: mg.solve(a, b, block=BLOCK, **options), (a,), np.linalg.solve(a, b))

    def iterated(method: str) -> Job:
        return Job(
            lambda a: mg.sparse.solve(a, side, method=method, rtol=1e-12).x,
            (m,),
            scipy.sparse.linalg.spsolve(m, side),
        )

    def saved(a: Any) -> Any:
        mg.save(folder / "out.zarr", mg.expm(a), overwrite=True)
        return mg.load(folder / "out.zarr")

    return {
        "Cholesky": solved(definite, assume_a="pos"),
        "LU": solved(g),
        "LDL": solved(symmetric, assume_a="sym"),
        "mixed precision": solved(definite, assume_a="pos", precision="mixed"),
        "QR": Job(lambda a: abs(mg.qr(a, block=BLOCK)[0]), (g,), abs(np.linalg.qr(g)[0])),
        "lstsq": Job(lambda a: mg.lstsq(a, tall[:, 0])[0], (tall,), np.eye(8)[0]),
        "tall QR": Job(lambda a: abs(mg.qr(a, mode="r")), (tall,), abs(np.linalg.qr(tall, "r"))),
        "matmul": Job(lambda a: mg.matmul(a, a, block=BLOCK), (g,), g @ g),
        "inv": Job(lambda a: mg.inv(a, block=BLOCK), (g,), np.linalg.inv(g)),
        "eigh": Job(lambda a: mg.eigvalsh(a, block=16), (small,), np.linalg.eigvalsh(small)),
        "svd": Job(lambda a: mg.svdvals(a, block=16), (small,), np.linalg.svdvals(small)),
        "stack": Job(mg.inv, (stack,), np.linalg.inv(stack)),
        "batched expm": Job(lambda a: mg.to_numpy(mg.expm(a)), (stack,), scipy.linalg.expm(stack)),
        "large expm": Job(lambda a: mg.expm(a, block=16), (small,), scipy.linalg.expm(small)),
        "tridiagonal": Job(
            lambda x: mg.to_numpy(mg.solve_tridiagonal(-1, 3, -1, x, axis=0)),
            (g[:, :50],),
            np.linalg.solve(band, g[:, :50]),
        ),
        "sparse product": Job(lambda a: a @ a, (m,), (m @ m).toarray()),
        "sparse triangular": Job(
            lambda a: mg.sparse.TriangularSolver(a).solve(side, trans="T"),
            (m,),
            scipy.linalg.solve_triangular(m.toarray(), side),
        ),
        "cg": iterated("cg"),
        "gmres": iterated("gmres"),
        "expm_multiply": Job(
            lambda a: mg.sparse.expm_multiply(a, side, t=-20),
            (m,),
            scipy.sparse.linalg.expm_multiply(-20 * m, side),
        ),
        "null space": Job(
            lambda a: mg.integer_nullspace(a, lattice=False),
            (digits,),
            mg.integer_nullspace(digits, lattice=False),
        ),
        "save": Job(saved, (stack,), scipy.linalg.expm(stack)),
    }
