"""`multigpu svd`: singular values and vectors of a matrix from a file."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import Any

import numpy as np

import multigpu as mg
from multigpu.backend.protocol import Array
from multigpu.cli import columns, inputs, reach, spectra
from multigpu.cli.job import Results
from multigpu.cli.workers import cluster_for
from multigpu.runtime.data.operands import common_dtype
from multigpu.runtime.monitoring.formatting import counted


def run(arguments: Namespace) -> None:
    job = spectra.job_for(arguments, ["a"], [], ["s", "u", "vh"])
    a = inputs.matrix(arguments.a, arguments, square=False)
    (m, n), dtype, iterates = a.shape, common_dtype(a), spectra.iterates(arguments, a)
    spectra.check_room(job, (m + n) * (arguments.k or min(m, n)), dtype)
    a = a if iterates else inputs.dense(a, arguments.a)
    with cluster_for(arguments) as cluster:
        if (results := job.begin(cluster, streams=False)) is None:
            a = spectra.placed(reach.readable(a, arguments.a, cluster))
            results = spectra.save(job, *_decompose(a, iterates, arguments), cluster)
    did = f"found {counted(results['count'], 'singular value')} of {m} x {n} {dtype}"
    method = "iterative" if iterates else "dense"
    spectra.report(job, {"m": m, "n": n, "dtype": str(dtype), "method": method, **results}, did)


def _decompose(a: Any, iterates: bool, arguments: Namespace) -> tuple[dict[str, Array], Results]:
    options, start = spectra.stopping(arguments), time.perf_counter()
    if iterates:
        u, s, vh = mg.sparse.svds(a, arguments.k, **options)
    else:
        u, s, vh = mg.svd(a, k=arguments.k, block=arguments.block)
    seconds = time.perf_counter() - start

    values, v = mg.to_numpy(s).astype(np.float64), mg.asarray(vh.T.conj())
    misfits = np.maximum(
        columns.lengths(columns.times(a, v), u, values),
        columns.lengths(columns.times(a, u, adjoint=True), v, values),
    )
    residual = columns.worst(misfits, values[0])
    orthogonality = float(np.maximum(columns.orthogonality(u), columns.orthogonality(v)))
    allowed = options["rtol"] * iterates
    errors = spectra.judged(residual, orthogonality, max(a.shape), u.dtype, allowed)
    return {"s": s, "u": u, "vh": vh}, {"seconds": seconds, **errors}
