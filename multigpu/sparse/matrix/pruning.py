"""Dropping a sparse matrix's small entries."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.reducing import nearby
from multigpu.backend.select import to_host
from multigpu.runtime.execution.executor import Executor
from multigpu.runtime.execution.plan import Plan
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import csr
from multigpu.sparse.matrix.array import operand, sparse_result
from multigpu.sparse.matrix.block import Block, Box
from multigpu.sparse.matrix.distributed_csr import DistributedCsr
from multigpu.sparse.matrix.distributing import from_pieces

_DIGIT = 16


def prune(A: Any, *, threshold: float | None = None, fraction: float | None = None) -> Any:
    """Return `A` without its smallest entries, as CSR. Give one of the two arguments.

    Parameters
    ----------
    threshold
        Drop the entries whose modulus is at most this. 0 drops the stored zeros.
    fraction
        Drop this share of the stored entries, to the nearest whole one: the smallest of the
        whole matrix, and among equals the earliest by rows.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.sparse.prune(mg.sparse.asarray([[4, -1], [2, -3]]), fraction=0.5).to_scipy().toarray()
    array([[ 4.,  0.],
           [ 0., -3.]])
    """
    if (threshold is None) == (fraction is None):
        raise ValueError("give prune either a threshold or a fraction")
    name, value, most = (
        ("threshold", threshold, math.inf) if fraction is None else ("fraction", fraction, 1)
    )
    if not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}")

    def step(plan: Plan, executor: Executor, a: DistributedCsr) -> DistributedCsr:
        if threshold is None:
            limit, ties = _select(plan, a, round(float(value) * a.nnz))
        else:
            limit, ties = int(np.float64(abs(float(value))).view(np.int64)), [a.nnz] * len(a.blocks)
        return from_pieces(plan, executor, a.held(plan, a.each(plan, _prune, limit, ties)), None)

    return sparse_result("prune", step, [operand(A, "A")])


def _keys(data: Array) -> Array:
    """Map the values to integers that sort as their moduli do, with NaN last."""
    wide = data.astype(np.result_type(data.dtype, np.float64), copy=False)
    return abs(wide).ravel().view(np.int64) & (2**63 - 1)


def _select(plan: Plan, a: DistributedCsr, count: int) -> tuple[int, list[int]]:
    """Return the key of the `count`th smallest entry, and how many equal ones each block must drop.

    The key is found digit by digit, from histograms, so no entry leaves its worker.
    """
    prefix = 0
    for shift in range(64 - _DIGIT, -1, -_DIGIT):
        counts = np.array(plan.fetch(plan.stage(a.each(plan, _histogram, prefix, shift))))
        before = np.r_[0, counts.sum(axis=0).cumsum()]
        digit = int(np.searchsorted(before[1:], count))
        prefix, count = prefix << _DIGIT | digit, count - int(before[digit])
    ties = counts[:, digit]
    return prefix, (count - (ties.cumsum() - ties)).tolist()


@named("histogram")
def _histogram(backend: Backend, block: Block, prefix: int, shift: int) -> Array:
    (keys,) = nearby(_keys(block.matrix.data))
    keys = keys >> shift
    digits = keys[keys >> _DIGIT == prefix] & (2**_DIGIT - 1)
    if isinstance(digits, np.ndarray):
        return np.bincount(digits, minlength=2**_DIGIT)
    # CuPy's bincount compiles for seconds, while its radix sort is prebuilt.
    xp, digits = backend.xp, digits.astype(np.int32)
    digits.sort()
    return np.diff(to_host(xp.searchsorted(digits, xp.arange(2**_DIGIT + 1, dtype=np.int32))))


@named("prune")
def _prune(backend: Backend, block: Block, limit: int, ties: int) -> Box:
    a = block.whole_rows()
    keys = _keys(a.data)
    equal = keys == limit
    return Box(csr.select(a, (keys > limit) | (equal & (equal.cumsum() > ties))))
