"""`multigpu tridiagonal`: a batch of systems, from files to a file."""

from __future__ import annotations

import math
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.cli import inputs, residuals
from multigpu.cli.job import Job, Results, warn
from multigpu.cli.workers import cluster_for
from multigpu.files.blocks import Notes, Watch
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.monitoring.formatting import counted

_OPERANDS = "dl", "d", "du", "b"


def run(arguments: Namespace) -> None:
    job = Job(arguments, _OPERANDS, ["axis", "periodic", "on_singular", "chunk_size", "decimal"])
    b = _read(arguments.b, arguments, arguments.axis)
    axis = normalize_axis_index(arguments.axis, b.ndim, "B") - b.ndim
    given = [*(_read(getattr(arguments, name), arguments, axis) for name in _OPERANDS[:3]), b]

    with cluster_for(arguments) as cluster:
        results = job.begin(cluster, streams=True)
        operands = [mg.asarray(v, chunks=-1) if isinstance(v, np.ndarray) else v for v in given]
        x = mg.solve_tridiagonal(
            *operands, axis=axis, periodic=arguments.periodic, on_singular=arguments.on_singular
        )
        job.check_shape(x.shape)
        if results is None:
            inspect = partial(residuals.of_tridiagonal, axis, arguments.periodic)
            watch = Watch(inspect, [_padded(v, x, axis) for v in operands])
            results = job.write(x, _summarize, watch)

    count = math.prod(np.delete(x.shape, axis).tolist())
    if spoiled := results["not_finite"]:
        warn(f"{counted(spoiled, 'solution')} of {count:,} came out as NaN or infinity")
    job.report(
        {**job.extent(x.shape, x.dtype), **results},
        f"solved {count:,} of {x.shape[axis]} rows in {x.dtype}",
        f"backward error {results['backward_error']:.2e}",
    )


def _read(given: complex | Path, arguments: Namespace, axis: int) -> Any:
    """In chunks of whole systems, so that each chunk is checked and kept on its own."""

    def whole(ndim: int) -> list[int]:
        return [0] if ndim == 1 else [axis] * (-ndim <= axis < ndim)

    if not isinstance(given, Path):
        return given
    x = inputs.dense(inputs.read(given, arguments, whole=whole), given)
    return x.ravel() if inputs.is_vector_as_text(x, given) else x


def _padded(operand: Any, x: Array, axis: int) -> Array:
    """With the axes of the solution, as `solve_tridiagonal` lines them up."""
    operand = operand if is_dask(operand) else np.asarray(operand, x.dtype)
    after = -axis - 1 if operand.ndim == 1 else 0
    return operand[(*[None] * (x.ndim - operand.ndim - after), ..., *[None] * after)]


def _summarize(notes: list[Notes]) -> Results:
    return {
        "backward_error": max(note["backward_error"] for note in notes),
        "not_finite": sum(note["not_finite"] for note in notes),
    }
