"""Reductions by the grid's code on one GPU, and `eig`, in float64 on CuPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import multigpu as mg
from benchmarks.harness import measure, row
from benchmarks.matrices import Matrix, distance, loss_of_orthogonality, right_hand_side
from multigpu.backend.select import cuda_backend


def _error(a: Any, symmetric: bool, reduced: tuple[Any, ...]) -> float:
    """Of the factors' product and of their orthogonality, on a random vector."""
    d, e, left, right = *reduced[:3], reduced[2].T if symmetric else reduced[3]
    x = cupy.asarray(right_hand_side(len(a)))
    y = right @ x
    z = d * y
    z[:-1] += e * y[1:]
    z[1:] += e * y[:-1] * symmetric
    return max(distance(left @ z, (a @ x).get()), *map(loss_of_orthogonality, (left, right)))


def _by_cusolver(symmetric: bool, a: Any) -> tuple[Any, ...]:
    backend, q = cuda_backend(), a.T.copy().T[None]
    d, e, *vh = (backend.tridiagonalize_stack if symmetric else backend.bidiagonalize_stack)(q)
    return tuple(x[0] for x in (d, e, q, *vh))


def _error_of_eig(a: Any, pairs: tuple[Any, Any]) -> float:
    w, v = pairs
    return float((abs(a @ v - v * w[..., None, :]).sum(axis=-2) / abs(a).sum(axis=-2)).max())


def in_process() -> Iterator[dict]:
    for reduce, n, peer in (
        (mg.tridiagonalize, 16384, "cuSOLVER sytrd and orgtr"),
        (mg.bidiagonalize, 8192, "cuSOLVER gebrd and orgbr"),
    ):
        symmetric = reduce is mg.tridiagonalize
        a, timings = Matrix(n, n, symmetric).whole(), []
        for function in (partial(reduce, block=1024), partial(_by_cusolver, symmetric)):
            function(a[:1100, :1100])
            error = partial(_error, a, symmetric)
            timings.append(measure(partial(function, a), error, repeats=2, warmed=True))
        yield row(f"{reduce.__name__}, n={n}, on a 1×1 grid", timings[0], peer, timings[1])

    for shape in ((2048, 2048), (512, 4, 4), (512, 32, 32)):
        a = cupy.asarray(np.random.default_rng(0).standard_normal(shape))
        ours, theirs = (
            measure(partial(eig, a), partial(_error_of_eig, a), repeats=3, budget=1)
            for eig in (mg.eig, cupy.linalg.eig)
        )
        yield row(f"eig, {' × '.join(map(str, shape))}", ours, "cupy.linalg.eig", theirs)
