"""Time-ordered products, block tridiagonal systems, pivoting in parallel, and time loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import cupy
import numpy as np

import multigpu as mg
from benchmarks import banded
from benchmarks.harness import Timing, free_gpu_memory, measure, row, row_beside_fastest, settle
from benchmarks.stacks import libraries, normal
from tests.support import adjoint, precise_expm, relative_error, wide


def _beside_peers(
    work: str,
    ours: Callable[..., Any],
    peers: dict[str, Callable[..., Any]],
    given: list[Any],
    error: Callable[[Any], float],
) -> dict:
    own, timings = measure(lambda: ours(*given), error, repeats=9), dict[str, Timing]()
    for name, function in peers.items():
        converted = list(map(libraries()[name][1], given))

        def run(function: Callable[..., Any] = function, operands: list[Any] = converted) -> Any:
            result = function(*operands)
            return getattr(result, "block_until_ready", lambda: result)()

        timings[name] = measure(run, error, repeats=3)
        free_gpu_memory()
    return row_beside_fastest(work, own, timings)


def _in_pairs(expm: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The peers multiply in pairs too, which is far faster than a loop over the steps."""

    def propagate(a: Any) -> Any:
        x = expm(a)
        while x.shape[1] > 1:
            x = x[:, 1::2] @ x[:, ::2]
        return x[:, 0]

    return propagate


def _propagate(count: int, steps: int, n: int) -> dict:
    torch, jax = (libraries()[name][0] for name in ("PyTorch", "JAX"))
    a = normal((count, steps, n, n), "complex128")
    a = (a - adjoint(a)) * (0.25 / n)

    def error(x: Any) -> float:
        """A long sequence is checked by being unitary, since a reference would take minutes."""
        x = wide(x[-1])
        if steps > 2**12:
            return relative_error(adjoint(x) @ x, np.eye(n))
        return relative_error(x, reduce(lambda p, e: e @ p, precise_expm(a[-1].get())))

    peers = {
        "PyTorch": _in_pairs(torch.linalg.matrix_exp),
        "JAX": jax.jit(_in_pairs(jax.scipy.linalg.expm)),
    }
    return _beside_peers(
        f"propagate, {count} × {steps:,} steps of {n}×{n}", mg.propagate, peers, [a], error
    )


def _thomas(xp: Any, scan: Callable[..., Any]) -> Callable[..., Any]:
    """Block elimination, which pivots only within the diagonal blocks."""

    def down(above: Any, blocks: Any) -> Any:
        dl, d, du, b = blocks
        known = dl @ above
        link = xp.linalg.solve(d - known[..., :-1], xp.concatenate([du, b - known[..., -1:]], -1))
        return link, link

    def up(below: Any, blocks: Any) -> Any:
        x = blocks[0][..., -1:] - blocks[0][..., :-1] @ below
        return x, x

    def solve(*operands: Any) -> Any:
        dl, d, du, b = (x.swapaxes(0, 1) for x in (*operands[:3], operands[3][..., None]))
        links = scan(down, xp.concatenate([d[0], b[0]], -1) * 0, (dl, d, du, b))[1]
        return scan(up, b[0] * 0, (links,), reverse=True)[1][..., 0].swapaxes(0, 1)

    return solve


def _scan_of(xp: Any) -> Callable[..., Any]:
    def scan(step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
        out, order = [None] * len(xs[0]), range(len(xs[0]))
        for t in reversed(order) if reverse else order:
            carry, out[t] = step(carry, [x[t] for x in xs])
        return carry, xp.stack(out)

    return scan


def _block_tridiagonal(count: int, n: int, m: int) -> dict:
    torch, jax = (libraries()[name][0] for name in ("PyTorch", "JAX"))
    given = [normal((count, n, m, m), "float64", seed) for seed in range(3)]
    given[1] += 3 * m * cupy.eye(m)
    given[0][:, 0] = given[2][:, -1] = 0
    given.append(normal((count, n, m), "float64", 3))

    def error(x: Any) -> float:
        *blocks, b, x = (wide(v[-8:]) for v in (*given, x))
        product = sum(v @ np.roll(x, 1 - k, 1)[..., None] for k, v in enumerate(blocks))
        return relative_error(product[..., 0], b)

    peers = {name: _thomas(xp, _scan_of(xp)) for name, xp in (("PyTorch", torch), ("CuPy", cupy))}
    peers["JAX"] = jax.jit(_thomas(jax.numpy, jax.lax.scan))
    work = f"block tridiagonal, {count:,} × {n} blocks of {m}×{m}"
    return _beside_peers(work, mg.solve_block_tridiagonal, peers, given, error)


def _pivoting(n: int) -> dict:
    given = [banded.diagonal((n,), seed) for seed in range(4)]
    given[0][0] = given[2][-1] = 0
    peer = banded.by_cusparse(given, 0, "dgtsv2", lambda *p: (n, 1, *p, n))
    return row(
        "one tridiagonal system of 2²² that needs pivoting", banded.ours(given, 0), "gtsv2", peer
    )


def _douglas(u: Any, r: float) -> Any:
    change = mg.matmul_tridiagonal(r, -2 * r, r, u, axis=0)
    for axis in (1, 2):
        change += mg.matmul_tridiagonal(r, -2 * r, r, u, axis=axis)
    for axis in range(3):
        change = mg.solve_tridiagonal(-r / 2, 1 + r, -r / 2, change, axis=axis)
    return u + change


def _time_loop(n: int, steps: int, r: float = 2.0) -> dict:
    """The field is the slowest mode, which each step shrinks by a known factor."""
    wave = cupy.sin(np.pi * cupy.arange(1, n + 1) / (n + 1))
    u, rate = wave[:, None, None] * wave[:, None] * wave, 4 * r * np.sin(np.pi / (2 * n + 2)) ** 2
    expected = u[n // 2].get() * (1 - 3 * rate / (1 + rate / 2) ** 3) ** steps

    def error(x: Any) -> float:
        return relative_error(x[n // 2], expected)

    peer = measure(lambda: reduce(lambda x, _: _douglas(x, r), range(steps), u), error, repeats=3)
    free_gpu_memory()
    with mg.start(1, backend="cuda"):
        placed = mg.asarray(u.get())
        ours = measure(
            lambda: mg.iterate(_douglas, placed, r, steps=steps), error, repeats=3, before=settle
        )
    return row(f"{steps} ADI steps on {n}³, on one worker", ours, "the loop in process", peer)


def in_process() -> Iterator[dict]:
    yield _propagate(4096, 1024, 4)
    yield _propagate(1, 2**20, 8)
    yield _block_tridiagonal(16384, 128, 4)
    yield _pivoting(2**22)
    yield _time_loop(256, 200)
