"""`multigpu solve`: one linear system from files."""

from __future__ import annotations

import math
import time
import warnings
from argparse import Namespace

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.cli import inputs, iterative, reach, residuals
from multigpu.cli.job import Job, Results, warn
from multigpu.cli.workers import cluster_for
from multigpu.dense.checks import check_matrix, check_sides
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.monitoring.formatting import counted

_OPTIONS = "method", "assume_a", "precision", "preconditioner", "rtol", "decimal"


def run(arguments: Namespace) -> None:
    iterative.check_flags(arguments)
    job = Job(arguments, ["a", "b"], _OPTIONS)
    a = inputs.read(arguments.a, arguments)
    check_matrix(a, None, square=True)
    b = inputs.right_hand_sides(arguments.b, arguments, a.shape[0]) if arguments.b else None
    if b is not None:
        check_sides(a.shape, b)
    job.check_shape(a.shape[:1] if b is None else b.shape)
    dtype = common_dtype(a, *([] if b is None else [b]))
    krylov = arguments.method in iterative.METHODS
    a = a if krylov else inputs.dense(a, arguments.a)
    with cluster_for(arguments) as cluster:
        if (results := job.begin(cluster, streams=False)) is None:
            a, b = reach.readable(a, arguments.a, cluster), reach.readable(b, arguments.b, cluster)
            x, found = (iterative.solve if krylov else _solve)(a, b, arguments)
            x = reach.writable(x, arguments.output, cluster)
            results = job.write(x, lambda notes: found)

    n, count = a.shape[0], 1 if b is None else math.prod(b.shape[1:])
    lines = [f"backward error {results['backward_error']:.2e}"]
    if krylov:
        steps = counted(results["iterations"], "iteration")
        lines.append(f"relative residual {results['residual']:.2e} after {steps}")
    job.report(
        {"n": n, "right_hand_sides": count, "dtype": str(dtype), **results},
        f"solved {n} x {n} {dtype}",
        *lines,
    )


def _solve(a: Array, b: Array, arguments: Namespace) -> tuple[Array, Results]:
    a, kind = mg.asarray(a), arguments.assume_a
    b = residuals.row_sums(a, kind) if b is None else mg.asarray(b)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mg.IllConditionedWarning)
        start = time.perf_counter()
        x = mg.solve(a, b, assume_a=kind, precision=arguments.precision, block=arguments.block)
        seconds = time.perf_counter() - start
    for warning in caught:
        warn(warning.message)
    error = residuals.of_dense(a, kind, x, b)
    return x, {
        "seconds": seconds,
        "backward_error": residuals.check(error, len(a), x.dtype, "scale A, or use mg.QR"),
        "ill_conditioned": any(w.category is mg.IllConditionedWarning for w in caught),
    }
