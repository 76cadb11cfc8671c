"""The functions of stacks, each beside the fastest of PyTorch, CuPy and JAX."""

from __future__ import annotations

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import cupy
import cupyx.scipy.linalg
import numpy as np

import multigpu as mg
from benchmarks.harness import Timing, free_gpu_memory, measure, row_beside_fastest
from multigpu.backend.cuda.fused.launch import MOST_ROLLED
from tests.support import adjoint, relative_error, wide

STACK_BYTES = 2**29
SIDES = 2, 3, 7, 12, 17, 24, 32, 33, 48, 64, 128, 256
DTYPES = "float32", "float64", "complex64", "complex128"
_CHECKED, _SECONDS_FOR_EACH, _LEAST_FREE = 4, 0.02, 48 * 2**30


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


def _peer(name: str, n: int, peer: str) -> Callable[..., Any] | None:
    """Return the peer's function that does the same work, if it has one for stacks."""
    lib = libraries()[peer][0]
    xp = lib.numpy if peer == "JAX" else lib
    if (name, peer) == ("eigh", "PyTorch") and n > 32:  # It takes these one at a time.
        return None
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
    return special[name] if name in special else getattr(xp.linalg, name)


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
    routine: Routine,
    function: Callable[..., Any],
    slices: list[list[Any]],
    last: list[Any],
    budget: float,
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

    return measure(run, error, repeats=3 if routine.iterates else 7, budget=budget)


class Case(NamedTuple):
    name: str
    n: int
    dtype: str = "float64"
    nbytes: int = STACK_BYTES

    def slices(self) -> tuple[int, int]:
        """Return the number of the peers' equal slices, and the matrices in each."""
        count = max(self.nbytes // (self.n**2 * np.dtype(self.dtype).itemsize), 1)
        parts = -(-count // ROUTINES[self.name].at_once)
        return parts, count // parts


@cache
def _compiled_by_jax(case: Case) -> Callable[..., Any]:
    jax, count = libraries()["JAX"][0], case.slices()[1]
    widths = {"vector": (case.n, 1), "matrix": (case.n, case.n)}.get(ROUTINES[case.name].second)
    shapes = [jax.ShapeDtypeStruct((count, case.n, k), case.dtype) for k in widths or (case.n,)]
    return jax.jit(_peer(case.name, case.n, "JAX")).lower(*shapes).compile()


def compare(case: Case, budget: float = math.inf) -> dict:
    routine, (parts, count) = ROUTINES[case.name], case.slices()
    given = operands(routine, case.n, case.dtype, parts * count)
    last = [wide(x[-_CHECKED:]) for x in given]
    ours, timings = _timed(routine, getattr(mg, case.name), [given], last, budget), {}
    slices = [[x[i * count : (i + 1) * count].copy() for x in given] for i in range(parts)]
    for peer, (_, convert) in libraries().items():
        if function := _compiled_by_jax(case) if peer == "JAX" else _peer(case.name, case.n, peer):
            converted = [list(map(convert, own)) for own in slices]
            timings[peer] = _timed(routine, function, converted, last, budget)
        if cupy.cuda.runtime.memGetInfo()[0] < _LEAST_FREE:
            free_gpu_memory()
    return row_beside_fastest(f"{case.name}, {case.n}×{case.n}", ours, timings)


def _first_call(case: Case) -> None:
    count = min(math.prod(case.slices()), MOST_ROLLED + 1)
    given = operands(ROUTINES[case.name], case.n, case.dtype, count)
    getattr(mg, case.name)(*given)


def compile_first(cases: Sequence[Case]) -> None:
    """Compile our kernels, into their cache, and JAX's, on all the cores."""
    libraries()
    with multiprocessing.get_context("spawn").Pool() as pool, ThreadPoolExecutor(4) as threads:
        ours = pool.map_async(_first_call, cases, chunksize=1)
        list(threads.map(_compiled_by_jax, cases))
        ours.get()


def headlines() -> Iterator[dict]:
    cases = [Case(name, n) for name in list(ROUTINES)[:4] for n in (4, 8, 16, 32)]
    cases += [Case(name, n) for name in ("eigh", "svd") for n in (3, 8, 32)]
    compile_first(cases)
    return map(compare, cases)


def _sized(name: str, n: int, dtype: str) -> Case:
    """The peers' iterations take minutes on the usual stack, and above 32 run matrix by matrix."""
    if not ROUTINES[name].iterates:
        return Case(name, n, dtype)
    count = 2**15 if n <= 32 else 2**13 if name == "eigh" else 16
    return Case(name, n, dtype, min(STACK_BYTES // 4, n * n * np.dtype(dtype).itemsize * count))


def every_size() -> Iterator[dict]:
    """For each function, up to 32 and above it, the size and dtype at which its lead is least."""
    groups = [
        [_sized(name, n, dtype) for n in SIDES if (n <= 32) == small for dtype in DTYPES]
        for name in ROUTINES
        for small in (True, False)
    ]
    compile_first([case for cases in groups for case in cases])
    for cases in groups:
        lines = [compare(case, _SECONDS_FOR_EACH) for case in cases]
        worst = min(lines, key=lambda x: x["peer"]["median_seconds"] / x["median_seconds"])
        for case, line in zip(cases, lines, strict=True):
            yield {**line, "work": f"{line['work']}, {case.dtype}", "unlisted": line is not worst}
