"""The echelon form's solutions from their residues modulo many primes, with a proof.

One prime gives a guess at the pivots: independent rows [B | C] of A, with B square. By Cramer's
rule the columns of [-det(B) B^-1 C; det(B)] are minors of A, so Hadamard's bound says how many
primes determine them. The result is returned only once all of this is known:

1. det B is not 0 modulo the first prime, so the rank is at least the order of B.
2. Each vector solves every row of A, and its free unknown is not 0, so the rank is at most that.
3. No vector uses a pivot to the right of its free unknown, so these are the echelon form's pivots.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from multigpu.backend import integers
from multigpu.backend.integers import flint, from_limbs, pivots_of, to_flint, to_limbs
from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import to_host
from multigpu.errors import MultiGPUError
from multigpu.exact.echelon import Solutions, split
from multigpu.exact.sizes import minor_bits
from multigpu.runtime.data.regions import even_sizes
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.telemetry import Work, named

_ATTEMPTS = 3
_FEW_PRIMES = 4
"""These are tried first, since the minors of a network are far below Hadamard's bound."""
_TASK_WORDS = 2**27
"""A task takes about this many residues at most."""


def by_primes(a: Array, executor: Executor) -> Solutions:
    for _ in range(_ATTEMPTS):
        if (solutions := _attempt(a, executor)) is not None:
            return solutions
    raise MultiGPUError(
        f"the null space failed its proof {_ATTEMPTS} times, which points to a faulty device; "
        "check the hardware, or pass a NumPy array to compute on the CPU"
    )


def _attempt(a: Array, executor: Executor) -> Solutions | None:
    rows, pivots, free = guess_pivots(a, random_prime())
    if not len(pivots):
        return None  # the prime divides every entry
    if not len(free):
        return Solutions.trivial(pivots, free)
    system = to_limbs(a.T[np.r_[pivots, free]])
    independent = system.take(rows, axis=1)
    # A bit for the sign, one to stay within a quarter of the product, and one for rounding.
    enough = integers.primes_for(math.ceil(minor_bits(a[rows])[-1]) + 3)

    lucky: dict[int, Array] = {}
    tried = 0
    for wanted in (_FEW_PRIMES, enough) if enough > 2 * _FEW_PRIMES else (enough,):
        while len(lucky) < wanted:
            if tried - len(lucky) >= enough:
                return None  # more primes divide det B than can
            primes = integers.primes(tried, wanted - len(lucky))
            tried += len(primes)
            lucky |= eliminate(executor, independent, primes)
        if (limbs := rebuild(executor, system, lucky)) is not None:
            vectors = np.vstack([from_limbs(part) for part in limbs])
            is_echelon = not vectors[:, :-1][pivots > free[:, None]].any()
            if is_echelon and vectors[:, -1].all():
                return Solutions(pivots, free, vectors)
    return None


def random_prime() -> int:
    """Drawn afresh from 50 million, so that no matrix is unlucky every time."""
    while not flint().fmpz(candidate := 2**30 + secrets.randbits(30)).is_prime():
        pass
    return candidate


def guess_pivots(a: Array, prime: int) -> tuple[Array, Array, Array]:
    """Modulo the prime: independent rows, the pivot unknowns and the free ones."""

    def pivots_in(matrix: Array) -> list[int]:
        return pivots_of(*flint().nmod_mat(to_flint(matrix), prime).rref())

    pivots = pivots_in(a)
    rows = pivots_in(a.T[pivots]) if 0 < len(pivots) < len(a) else range(len(pivots))
    return np.array(rows, int), *split(a.shape[1], pivots)


def eliminate(executor: Executor, system: Array, primes: list[int]) -> dict[int, Array]:
    """The vectors' residues by prime, but for the unlucky primes, which divide det B."""
    columns, rows, _ = system.shape
    shares = _shares(executor, len(primes), columns * rows)
    flops = rows**2 * (2 * columns - rows)
    parts = _on_workers(executor, _eliminate, system, shares, lambda share: primes[share], flops)
    residues = (vectors for part in parts for vectors in part)
    return {prime: x for prime, x in zip(primes, residues, strict=True) if x[0, -1]}


@named("eliminate")
def _eliminate(backend: Backend, system: Array, primes: list[int]) -> Array:
    return to_host(backend.modular().solve(backend.asarray(system), primes))


def rebuild(executor: Executor, system: Array, lucky: dict[int, Array]) -> list[Array] | None:
    """The vectors as limbs, in groups, if they all solve the system."""
    free, terms = next(iter(lucky.values())).shape

    def group(share: slice) -> tuple[slice, list[int], Array]:
        return share, list(lucky), np.stack([x[share] for x in lucky.values()])

    shares = _shares(executor, free, len(lucky) * terms)
    flops = 2 * len(lucky) * terms * (len(lucky) + system.shape[1])
    parts = _on_workers(executor, _rebuild, system, shares, group, flops)
    return None if any(part is None for part in parts) else parts


@named("rebuild")
def _rebuild(backend: Backend, system: Array, group: tuple[slice, list[int], Array]) -> Array:
    share, primes, residues = group
    modular = backend.modular()
    b, c = np.split(system, [residues.shape[-1] - 1])
    limbs = modular.combine(backend.asarray(residues), primes)
    proved = modular.are_solutions(backend.asarray(np.concatenate([b, c[share]])), limbs)
    return to_host(limbs) if proved else None


def _shares(executor: Executor, count: int, words_each: int) -> list[slice]:
    """Equally many for each worker."""
    workers = len(executor.resources().devices)
    tasks = workers * -(-count * words_each // (workers * _TASK_WORDS))
    return [slice(*ends) for ends in pairwise((0, *accumulate(even_sizes(count, tasks))))]


def _on_workers(
    executor: Executor,
    task: Callable[..., Array],
    system: Array,
    shares: Sequence[slice],
    argument: Callable[[slice], object],
    flops_each: float,
) -> list[Array]:
    """The result of ``task(backend, system, argument(share))`` for each share, on the host."""

    def build(plan: Plan) -> list[Array]:
        copies = {worker: plan.send(system, to=worker) for worker in plan.workers[: len(shares)]}
        calls = []
        for i, share in enumerate(shares):
            worker = plan.workers[i % len(plan.workers)]
            arguments = copies[worker], plan.send(argument(share), to=worker)
            work = Work(flops=flops_each * (share.stop - share.start))
            calls.append(plan.call(task, *arguments, on=worker, work=work, movable=True))
        return plan.fetch(plan.finish(calls))

    return executor.run("integer_nullspace", build)
