"""The eigendecomposition of a Hermitian matrix that no one device takes: it is bisected until the
parts are diagonal or fit a device, and those are then solved side by side."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from multigpu.backend.protocol import LOWER, Array, Backend, DType
from multigpu.backend.select import to_host
from multigpu.dense.bisection import bisect
from multigpu.dense.chunk import Chunk
from multigpu.dense.combination import Term, combine
from multigpu.dense.measures import measure
from multigpu.dense.polar import rounding_error
from multigpu.dense.product import product
from multigpu.dense.setting import Setting
from multigpu.dense.spreading import Outcome, take
from multigpu.runtime.data.regions import Pieces, Region, assemble, bring
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.telemetry import Work, flops_in

WORKSPACE = 6
"""On one device, in matrices: the one gathered, its copy, and cuSOLVER's four."""
_LARGEST_ON_A_GPU = 32768
_LARGEST_SHARE = 0.7
"""Of the order, so that no device gets more than half of the entries."""


def largest_on_one_device(on: Setting, matrices: int) -> int:
    """The order of a problem that needs room for so many matrices."""
    _, capacity = on.executor.resources()
    order = math.isqrt(capacity // (matrices * on.dtype.itemsize))
    return min(order, _LARGEST_ON_A_GPU) if on.executor.backend_name == "cuda" else order


def flops(n: int, vectors: bool) -> float:
    return n**3 * (14 / 3 if vectors else 4 / 3)


class _Part(NamedTuple):
    """basis^H (A - shift) basis, as a matrix or else as its diagonal."""

    matrix: Array
    shift: float
    basis: Array = None
    diagonal: Array = None


def divide_and_conquer(on: Setting, a: Array, norm: float, *, vectors: bool) -> tuple[Array, Array]:
    """Ascending eigenvalues on the host, and the `vectors`. `norm` is Frobenius's."""
    n, eps = len(a), float(np.finfo(on.dtype).eps)
    largest = max(1, min(largest_on_one_device(on, WORKSPACE + 1), int(_LARGEST_SHARE * n)))
    pending, parts, tolerance = [_Part(a, 0)], [], rounding_error(on, a, norm)
    del a
    while pending:
        part = pending.pop()
        if len(part.matrix) <= largest:
            parts.append(part)
            continue
        diagonal = measure(on, part.matrix).diagonal.real.astype(np.float64)
        rest = measure(on, combine(on, part.matrix.shape, Term(part.matrix), diagonal=-diagonal))
        if rest.frobenius <= 2 * eps * norm:
            parts.append(part._replace(matrix=None, diagonal=diagonal))
            continue
        for half in reversed(bisect(on, part.matrix, diagonal, rest, tolerance)):
            basis = half.basis if part.basis is None else product(on, part.basis, half.basis)
            pending.append(_Part(half.matrix, part.shift + half.shift, basis if vectors else None))

    solved = _conquer(on, [part.matrix for part in parts if part.diagonal is None], vectors)
    values, terms, start = [], [], 0
    for part in parts:
        own, rotation = solved.pop(0) if part.diagonal is None else _sorted(on, part, vectors)
        if vectors:
            columns = rotation if part.basis is None else product(on, part.basis, rotation)
            terms.append(Term(columns, at=(0, start)))
        values.append(own.astype(np.float64) + part.shift)
        start += len(own)
    # Neighbouring parts may overlap by a rounding error.
    return np.sort(np.concatenate(values)), combine(on, (n, n), *terms) if vectors else None


def _sorted(on: Setting, part: _Part, vectors: bool) -> tuple[Array, Array]:
    order = np.argsort(part.diagonal, kind="stable")
    permutation = combine(on, (len(order),) * 2, then=partial(_permute, order)) if vectors else None
    return part.diagonal[order], permutation


def _permute(order: Array, backend: Backend, region: Region, out: Array) -> None:
    out[backend.asarray(order[region[1]]), backend.xp.arange(out.shape[1])] = 1


def _conquer(on: Setting, matrices: list[Array], vectors: bool) -> list[tuple[Array, Array]]:
    def build(plan: Plan) -> list[tuple[Array, Array]]:
        handles, grids = [], [tuple(zip(matrix.shape)) for matrix in matrices]
        for i, (matrix, chunks) in enumerate(zip(matrices, grids, strict=True)):
            n, worker = len(matrix), plan.workers[i % len(plan.workers)]
            pieces = bring(plan, plan.source(matrix), (slice(0, n),) * 2, to=worker)
            work = Work(None, flops_in(on.dtype, flops(n, vectors)), 2 * matrix.nbytes)
            leaf = plan.call(_leaf, n, on.dtype, pieces, vectors, on=worker, work=work)
            handles.append(plan.call(take, leaf, None, on=worker, priority=1))
            if vectors:
                handles += plan.as_chunks([plan.call(take, leaf, 0, on=worker, priority=1)], chunks)
        stored = plan.finish(handles)
        if not vectors:
            return [(values, None) for values in plan.fetch(stored)]
        rotations = (
            on.executor.array([x], c, on.dtype) for x, c in zip(stored[1::2], grids, strict=True)
        )
        return list(zip(plan.fetch(stored[::2]), rotations, strict=True))

    return on.executor.run("eigh", build) if matrices else []


def _leaf(backend: Backend, n: int, dtype: DType, payloads: list[Pieces], vectors: bool) -> Outcome:
    a = assemble(backend, payloads, (n, n), dtype, share=True)
    (values, *rotation), _ = eigh(Chunk(backend, (), (), dtype), vectors, a)
    return Outcome(rotation, to_host(values))


def eigh(chunk: Chunk, vectors: bool, a: Array) -> tuple[list[Array], None]:
    """On one device."""
    a = chunk.load("a", a, LOWER)
    chunk.drop_imaginary_diagonal(a)
    if a.size:
        scales = chunk.normalize(a)
        values = chunk.backend.eigh_stack(a, vectors=vectors) * scales[:, None]
    else:
        values = chunk.backend.xp.empty(a.shape[:2], np.finfo(a.dtype).dtype)
    return [chunk.shaped(x) for x in (values, a)[: 1 + vectors]], None
