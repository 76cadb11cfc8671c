"""`multigpu eigh`: eigenvalues and eigenvectors of a Hermitian matrix from a file."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from typing import Any

import numpy as np
import scipy.sparse

import multigpu as mg
from multigpu.backend.protocol import Array, DType
from multigpu.cli import columns, hermitian, inputs, reach, spectra
from multigpu.cli.job import Results
from multigpu.cli.workers import cluster_for
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.monitoring.formatting import counted

_OPTIONS = "which", "above", "at_most", "assume_a", "preconditioner"


def run(arguments: Namespace) -> None:
    _check_flags(arguments)
    job = spectra.job_for(arguments, ["a", "mass"], _OPTIONS, ["w", "v"])
    paths = [path for path in (arguments.a, arguments.mass) if path]
    given = [inputs.matrix(path, arguments, square=True) for path in paths]
    n, dtype = given[0].shape[0], common_dtype(*given)
    if (shape := given[-1].shape) != (n, n):
        raise ValueError(f"the mass matrix must have the shape of A, {n, n}, not {shape}")
    iterates = spectra.iterates(arguments, given[0], must=arguments.which == "magnitude")
    if not _interval(arguments):
        spectra.check_room(job, n * (arguments.k or n), dtype)
    if not iterates:
        given = list(map(inputs.dense, given, paths))
    as_hermitian = hermitian.mirrored if arguments.assume_a else hermitian.checked

    with cluster_for(arguments) as cluster:
        if (results := job.begin(cluster, streams=False)) is None:
            for i, path in enumerate(paths):
                x = reach.readable(given[i], path, cluster)
                given[i] = as_hermitian(
                    x if scipy.sparse.issparse(x) else mg.asarray(x), path, dtype
                )
            results = spectra.save(job, *_decompose(given, dtype, iterates, arguments), cluster)
    did = f"found {counted(results['count'], 'eigenpair')} of {n} x {n} {dtype}"
    method = "iterative" if iterates else "dense"
    spectra.report(job, {"n": n, "dtype": str(dtype), "method": method, **results}, did)


def _interval(arguments: Namespace) -> tuple[float, float] | None:
    low, high = arguments.above, arguments.at_most
    if low is None and high is None:
        return None
    return -math.inf if low is None else low, math.inf if high is None else high


def _check_flags(arguments: Namespace) -> None:
    if interval := _interval(arguments):
        if arguments.k or arguments.method == "iterative":
            raise ValueError("--above and --at-most go with neither -k nor --method iterative")
        if interval[0] >= interval[1]:
            raise ValueError("--above must be less than --at-most")
    if arguments.which and not arguments.k:
        raise ValueError("--which needs -k")
    if arguments.which == "magnitude" and (arguments.method == "dense" or arguments.block):
        raise ValueError("--which magnitude goes with neither --method dense nor --block")
    if arguments.preconditioner and arguments.which not in (None, "smallest"):
        raise ValueError("--preconditioner helps only with --which smallest")


def _decompose(
    given: list[Any], dtype: DType, iterates: bool, arguments: Namespace
) -> tuple[dict[str, Array], Results]:
    """`given` has A, and then the mass matrix if there is one."""
    norms, matrices = list(map(_one_norm, given)), list(map(spectra.placed, given))
    a, mass = (*matrices, None)[:2]
    start = time.perf_counter()
    w, v = (_iterate if iterates else _dense)(a, mass, arguments)
    seconds = time.perf_counter() - start

    residual = orthogonality = 0.0
    if (values := mg.to_numpy(w).astype(np.float64)).size:
        mv = v if mass is None else columns.times(mass, v)
        scales = (norms[0] + abs(values) * sum(norms[1:])) * columns.lengths(v)
        residual = columns.worst(columns.lengths(columns.times(a, v), mv, values), scales)
        orthogonality = columns.orthogonality(v, None if mass is None else mv)
    # The errors of a pencil grow with the condition of its mass matrix, so half the digits may go.
    allowed = 0 if mass is None else math.sqrt(np.finfo(dtype).eps)
    allowed += spectra.stopping(arguments)["rtol"] * iterates
    errors = spectra.judged(residual, orthogonality, len(v), dtype, allowed)
    return {"w": w, "v": v}, {"seconds": seconds, **errors}


def _one_norm(a: Any) -> float:
    return float(abs(a).sum(axis=0).max() if scipy.sparse.issparse(a) else mg.norm(a, ord=1))


def _dense(a: Array, mass: Array, arguments: Namespace) -> tuple[Array, Array]:
    n, k = len(a), arguments.k
    ends = k and ((n - k, n - 1) if arguments.which == "largest" else (0, k - 1))
    return mg.eigh(
        a, mass, subset_by_index=ends, subset_by_value=_interval(arguments), block=arguments.block
    )


def _iterate(a: Any, mass: Any, arguments: Namespace) -> tuple[Array, Array]:
    options = spectra.stopping(arguments)
    if arguments.preconditioner:
        a = mg.sparse.asarray(a)
        options["preconditioner"] = getattr(mg.sparse, arguments.preconditioner)(a)
    return mg.sparse.eigsh(a, arguments.k, which=arguments.which or "smallest", M=mass, **options)
