"""`multigpu solve --method cg`, and the other Krylov methods."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import Any

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.cli import columns
from multigpu.cli.job import Results

METHODS = "cg", "gmres", "bicgstab", "minres"
PRECONDITIONERS = "jacobi", "ilu0", "ic0", "amg"


def check_flags(arguments: Namespace) -> None:
    """A flag that the method would ignore is refused."""
    if arguments.method in METHODS:
        needs, defaults = "dense", {"assume_a": "gen", "precision": "full", "block": None}
    else:
        needs, defaults = "|".join(METHODS), dict.fromkeys(["preconditioner", "rtol", "maxiter"])
    for name, default in defaults.items():
        if getattr(arguments, name) != default:
            raise ValueError(f"--{name.replace('_', '-')} needs --method {needs}")


def solve(given: Any, b: Array, arguments: Namespace) -> tuple[Array, Results]:
    a = mg.sparse.asarray(given)
    b = a @ np.ones(a.shape[0], a.dtype) if b is None else b
    options = {"maxiter": arguments.maxiter} | (
        {} if arguments.rtol is None else {"rtol": arguments.rtol}
    )
    start = time.perf_counter()
    if arguments.preconditioner:
        options["preconditioner"] = getattr(mg.sparse, arguments.preconditioner)(a)
    solution = mg.sparse.solve(a, b, method=arguments.method, **options)
    seconds = time.perf_counter() - start

    def largest(x: Array) -> Array:
        return np.abs(x).max(axis=0, initial=0).astype(np.float64)

    x, b, reached = map(mg.to_numpy, (solution.x, b, a @ solution.x))
    norm = largest(mg.to_numpy(abs(given.astype(a.dtype)).sum(axis=1)).ravel())
    return solution.x, {
        "seconds": seconds,
        "backward_error": columns.worst(largest(b - reached), norm * largest(x) + largest(b)),
        "ill_conditioned": None,
        "iterations": solution.iterations,
        "residual": float(solution.residuals[-1]),
    }
