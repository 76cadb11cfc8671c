"""The functions of stacks, each beside the fastest of PyTorch, CuPy and JAX."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import cupy
import cupyx.scipy.linalg
import numpy as np

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row_beside_fastest
from tests.support import adjoint, relative_error, wide

STACK_BYTES = 2**29
SIDES = 2, 3, 5, 8, 12, 17, 24, 32, 33, 64, 128, 256
DTYPES = "float32", "float64", "complex64", "complex128"
_CHECKED = 4


@cache
def libraries() -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    """Return each peer's module, and how it takes a CuPy array."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    return {
        "PyTorch": (torch, torch.from_dlpack),
        "CuPy": (cupy, lambda x: x),
        "JAX": (jax, jax.numpy.from_dlpack),
    }


def _lu(peer: str, lib: Any, a: Any) -> Any:
    """Ours gives the two factors apart, and the permutation on the host."""
    packed, order = (lib.linalg.lu_factor if peer == "PyTorch" else lib.lax.linalg.lu)(a)[:2]
    xp = lib if peer == "PyTorch" else lib.numpy
    eye = xp.eye(a.shape[-1], dtype=a.dtype, **({"device": a.device} if peer == "PyTorch" else {}))
    return order, xp.tril(packed, -1) + eye, xp.triu(packed)


def _peer(name: str, peer: str) -> Callable[..., Any] | None:
    """Return the peer's function that does the same work, if it has one for stacks."""
    lib = libraries()[peer][0]
    xp = lib.numpy if peer == "JAX" else lib
    special = {
        "matmul": xp.matmul,
        "lu": None if peer == "CuPy" else lambda a: _lu(peer, lib, a),
        "svd": lambda a: xp.linalg.svd(a, full_matrices=False),
        "norm": lambda a: xp.linalg.norm(a, None, (-2, -1)),
        # PyTorch's lstsq on a GPU assumes full rank.
        "lstsq": lib.vmap(xp.linalg.lstsq)
        if peer == "JAX"
        else lambda a, b: (xp.linalg.pinv(a) @ b,),
        "solve_triangular": {
            "PyTorch": lambda a, b: lib.linalg.solve_triangular(a, b, upper=True),
            "CuPy": cupyx.scipy.linalg.solve_triangular,
            "JAX": lambda a, b: lib.scipy.linalg.solve_triangular(a, b),
        }[peer],
    }
    function = special[name] if name in special else getattr(xp.linalg, name)
    return lib.jit(function) if peer == "JAX" else function


class Routine(NamedTuple):
    kind: str
    error: Callable[..., float]
    """It takes the last few matrices of the operands, and then of the results."""
    second: str = ""
    at_once: int = 2**30
    """The peers run out of memory or fail on larger stacks, so they get slices of this many."""
    iterates: bool = False


def _solved(a: Any, b: Any, x: Any, *_: Any) -> float:
    return float(abs(a @ x - b).max() / (abs(a).sum(axis=2).max() * abs(x).max()))


def _factored(a: Any, _: Any, l: Any, u: Any) -> float:
    """The peers give their pivots in other forms, and this does not depend on the rows' order."""
    return relative_error(adjoint(l @ u) @ l @ u, adjoint(a) @ a)


ROUTINES = {
    "solve": Routine("general", _solved, "vector"),
    "cholesky": Routine("definite", lambda a, l: relative_error(l @ adjoint(l), a)),
    "inv": Routine("general", lambda a, x: _solved(a, np.eye(len(a[0])), x)),
    "slogdet": Routine("general", lambda a, _, log: abs(log - np.linalg.slogdet(a)[1]).max()),
    "eigh": Routine(
        "definite", lambda a, w, v: relative_error(v * w[:, None] @ adjoint(v), a), "", 2**15, True
    ),
    "svd": Routine(
        "general", lambda a, u, s, vh: relative_error(u * s[:, None] @ vh, a), "", 2**18, True
    ),
    "det": Routine("general", lambda a, x: abs(x / np.linalg.det(a) - 1).max()),
    "lu": Routine("general", _factored),
    "solve_triangular": Routine("definite", lambda a, b, x: _solved(np.triu(a), b, x), "vector"),
    "matmul": Routine("general", lambda a, b, c: relative_error(c, a @ b), "matrix"),
    "norm": Routine("general", lambda a, x: abs(x / np.linalg.norm(a, axis=(1, 2)) - 1).max()),
    "lstsq": Routine("general", _solved, "vector", 2**18, True),
    "pinv": Routine("general", lambda a, x: _solved(a, np.eye(len(a[0])), x), "", 2**18, True),
}


def normal(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Any:
    parts = 1 + (np.dtype(dtype).kind == "c")
    x = cupy.random.default_rng(seed).standard_normal(
        (*shape[:-1], shape[-1] * parts), np.finfo(dtype).dtype
    )
    return x.view(dtype)


def operands(routine: Routine, n: int, dtype: str, count: int) -> list[Any]:
    """A general matrix is the identity plus noise, with its rows turned so that it needs pivots."""
    a = normal((count, n, n), dtype)
    a *= 0.1 / n**0.5
    if routine.kind == "definite":
        a = a + adjoint(a)
    a += cupy.roll(cupy.eye(n, dtype=dtype), n // 2 * (routine.kind == "general"), 0)
    second = {"vector": (count, n, 1), "matrix": (count, n, n)}.get(routine.second)
    return [a, normal(second, dtype, 1)] if second else [a]


def _timed(
    routine: Routine, function: Callable[..., Any], slices: list[list[Any]], last: list[Any]
) -> Timing:
    """`function` takes each slice of the operands in turn."""

    def run() -> Sequence[Any]:
        for given in slices:
            results = function(*given)
            results = results if isinstance(results, tuple | list) else [results]
            if routine is ROUTINES["lu"]:
                results[0].cpu() if hasattr(results[0], "cpu") else np.asarray(results[0])
        getattr(results[-1], "block_until_ready", lambda: None)()
        return results

    def error(results: Sequence[Any]) -> float:
        return routine.error(*last, *(wide(x[-len(last[0]) :]) for x in results))

    return measure(run, error, repeats=3 if routine.iterates else 7)


def compare(name: str, n: int, dtype: str, nbytes: int = STACK_BYTES) -> dict:
    routine, count = ROUTINES[name], max(nbytes // (n * n * np.dtype(dtype).itemsize), 1)
    given = operands(routine, n, dtype, count)
    last = [wide(x[-_CHECKED:]) for x in given]
    ours, timings = _timed(routine, getattr(mg, name), [given], last), {}
    edges = np.linspace(0, count, 1 + -(-count // routine.at_once)).astype(int).tolist()
    for peer in libraries():
        if function := _peer(name, peer):
            convert = libraries()[peer][1]
            slices = [[convert(x[i:j].copy()) for x in given] for i, j in pairwise(edges)]
            timings[peer] = _timed(routine, function, slices, last)
            del slices
            free_gpu_memory()
    return row_beside_fastest(f"{name}, {n}×{n}", ours, timings)


def _first_call(name: str, n: int, dtype: str) -> None:
    getattr(mg, name)(*operands(ROUTINES[name], n, dtype, 16))


def compile_first(cases: Sequence[tuple[str, int, str]]) -> None:
    """Fill the cache of kernels on all the cores."""
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(_first_call, cases, chunksize=1)


def headlines() -> Iterator[dict]:
    cases = [(name, n, "float64") for name in list(ROUTINES)[:4] for n in (4, 8, 16, 32)]
    cases += [(name, n, "float64") for name in ("eigh", "svd") for n in (3, 8, 32)]
    compile_first(cases)
    return (compare(*case) for case in cases)


def bytes_for(name: str, n: int) -> int:
    """The peers' iterations take minutes on the usual stack, and above 32 run matrix by matrix."""
    if not ROUTINES[name].iterates:
        return STACK_BYTES
    return min(STACK_BYTES // 16, n * n * 8 * (2**17 if n <= 32 else 256 if name == "eigh" else 32))


def every_size() -> Iterator[dict]:
    """For each function, up to 32 and above it, the size and dtype at which its lead is least."""
    compile_first([(name, n, dtype) for name in ROUTINES for n in SIDES for dtype in DTYPES])
    for name in ROUTINES:
        for sides in ([n for n in SIDES if n <= 32], [n for n in SIDES if n > 32]):
            lines = []
            for n, dtype in ((n, dtype) for n in sides for dtype in DTYPES):
                line = compare(name, n, dtype, bytes_for(name, n))
                lines.append({**line, "work": f"{line['work']}, {dtype}", "unlisted": True})
            min(lines, key=lambda x: x["peer"]["median_seconds"] / x["median_seconds"]).pop(
                "unlisted"
            )
            yield from lines
