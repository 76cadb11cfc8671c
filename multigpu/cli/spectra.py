"""What `multigpu eigh` and `multigpu svd` share: their flags, their output and their report."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

import multigpu as mg
from multigpu.backend.protocol import Array, DType
from multigpu.cli import members, reach, residuals
from multigpu.cli.job import Job, Results
from multigpu.dense.checks import check_count
from multigpu.files import formats
from multigpu.runtime.data.operands import tolerance

METHODS = "auto", "dense", "iterative"
RTOL = 1e-8
_OPTIONS = "k", "method", "rtol", "values_only", "decimal"


def job_for(
    arguments: Namespace, inputs: Sequence[str], options: Sequence[str], names: Sequence[str]
) -> Job:
    """`names` are those of the results, with the values first."""
    path, names = arguments.output, () if arguments.values_only else names
    if path and names and formats.ending_of(path) not in members.ENDINGS:
        raise ValueError(
            f"{path}: to hold {', '.join(names)}, the output's name must end in "
            f"{' or '.join(members.ENDINGS)}; with --values-only it may have any dense format"
        )
    return Job(arguments, inputs, [*_OPTIONS, *options], names)


def iterates(arguments: Namespace, a: Any, *, must: bool = False) -> bool:
    """Choose the method. A bad K is refused, and so is a flag that the method would ignore."""
    if arguments.k is not None:
        check_count(arguments.k, a.shape)
    elif arguments.method == "iterative":
        raise ValueError("--method iterative needs -k")
    suits = arguments.k is not None and (must or scipy.sparse.issparse(a))
    chosen = arguments.method == "iterative" or (arguments.method == "auto" and suits)
    if chosen and arguments.block:
        raise ValueError("--block needs --method dense")
    for name in () if chosen else ("rtol", "maxiter", "preconditioner"):
        if getattr(arguments, name, None) is not None:
            raise ValueError(f"--{name} needs -k, and a sparse file or --method iterative")
    if arguments.rtol is not None:
        tolerance("rtol", arguments.rtol)
    return chosen


def check_room(job: Job, entries: int, dtype: DType) -> None:
    if job.path:
        members.check_room(entries * dtype.itemsize, job.path)


def stopping(arguments: Namespace) -> dict[str, Any]:
    """Return the options that end an iteration."""
    return {
        "rtol": RTOL if arguments.rtol is None else arguments.rtol,
        "maxiter": arguments.maxiter,
    }


def placed(a: Any) -> Any:
    return mg.sparse.asarray(a) if scipy.sparse.issparse(a) else mg.asarray(a)


def judged(residual: float, orthogonality: float, n: int, dtype: DType, allowed: float) -> Results:
    """Refuse errors beyond rounding, or beyond what the method is `allowed` on top of that."""
    errors = {"residual": residual, "orthogonality": orthogonality}
    for name, error in zip(("residual", "loss of orthogonality"), errors.values(), strict=True):
        residuals.check(error, n, dtype, "scale A, or try the other --method", name, allowed)
    return errors


def save(job: Job, arrays: dict[str, Array], found: Results, cluster: mg.Cluster) -> Results:
    """The first of the `arrays` holds the values. Without an output, the results list them."""
    values = mg.to_numpy(next(iter(arrays.values())))
    ends = np.sort(values)[[0, -1]].tolist() if values.size else [None, None]
    results = {"count": len(values), "smallest": ends[0], "largest": ends[1], **found}
    if job.path is None:
        return {**results, "values": values.tolist()}
    if not job.members:
        return job.write(values, lambda notes: results)
    if formats.ending_of(job.path) == formats.ZARR:
        arrays = {name: reach.writable(x, job.path, cluster) for name, x in arrays.items()}
    job.write_members(arrays, results)
    return results


def report(job: Job, results: Results, did: str) -> None:
    lines = [f"residual {results['residual']:.2e}, orthogonality {results['orthogonality']:.2e}"]
    if "values" in results:
        lines += map(repr, results["values"])
    elif results["count"]:
        lines.append(f"smallest {results['smallest']:.10g}, largest {results['largest']:.10g}")
    job.report(results, did, *lines)
