"""Numbers that each row takes from the rows that it depends on: levels, and colours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from multigpu.backend.protocol import Array, Backend
from multigpu.backend.select import to_host
from multigpu.runtime.execution.plan import Handle, Plan
from multigpu.runtime.monitoring.telemetry import named
from multigpu.sparse.matrix import algebra, csr, moving
from multigpu.sparse.matrix.array import square
from multigpu.sparse.matrix.block import Block, Box
from multigpu.sparse.matrix.distributed_csr import DistributedCsr
from multigpu.sparse.matrix.placing import executor_for, placed


def color(A: Any) -> Array:
    """A colour for each row, such that rows i and j differ if (i, j) or (j, i) is stored.

    Each row in turn takes the least colour that it can, so the result is the same on any
    backend and any number of workers. It is a NumPy array of integers from 0.

    Examples
    --------
    >>> import multigpu as mg
    >>> mg.sparse.color(mg.sparse.asarray([[1, 1, 0], [0, 1, 1], [0, 0, 1]]))
    array([0, 1, 0])
    """
    matrix = square(A, "A")
    executor = executor_for(matrix)

    def build(plan: Plan) -> Array:
        a = placed(plan, executor, matrix)
        a = a.with_values(plan, a.each(plan, _ones), np.dtype(np.float32))
        both = algebra.added(plan, executor, a, algebra.transposed(plan, a), 1)
        earlier = algebra.triangle(plan, executor, both, lower=True, strict=True)
        return label_rows(plan, earlier, lower=True, colour=True)

    return executor.run("color", build)


@named("ones")
def _ones(backend: Backend, block: Block) -> Block:
    ones = backend.xp.ones(block.matrix.data.shape, np.float32)
    return replace(block, matrix=block.matrix._replace(data=ones))


def label_rows(plan: Plan, a: DistributedCsr, *, lower: bool, colour: bool) -> Array:
    """Label a triangular matrix's rows block by block, since each needs the earlier labels."""
    homes = a.homes(plan)
    labels: list[Handle] = [None] * len(homes)
    for rank in range(len(homes))[:: 1 if lower else -1]:
        arguments = a.blocks[rank], moving.needed(plan, a, labels, rank), lower, colour
        labels[rank] = plan.call(_label, *arguments, on=homes[rank], movable=True)
    on_host = [
        plan.call(_to_host, x, on=w, movable=True) for x, w in zip(labels, homes, strict=True)
    ]
    return np.concatenate(plan.fetch(plan.stage(on_host)), dtype=np.int64)


@named("label")
def _label(backend: Backend, block: Block, known: list[Box], lower: bool, colour: bool) -> Box:
    a, first = block.matrix, block.below
    own = Box(backend.xp.zeros(a.height, np.int32))
    labels = moving.extended(backend, [*known, own] if lower else [own, *known])
    others = csr.select(a, a.indices != csr.rows_of(a) + first)
    backend.sparse.label_rows(others, labels, first, lower=lower, colour=colour)
    return Box(labels[first : first + a.height])


@named("to_host")
def _to_host(backend: Backend, labels: Box) -> Array:
    return to_host(labels.value)
