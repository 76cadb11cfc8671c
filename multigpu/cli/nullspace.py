"""`multigpu nullspace`: the integer solutions of A x = 0, with every digit."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

import multigpu as mg
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.backend.protocol import Array
from multigpu.cli import inputs
from multigpu.cli.job import Job, warn
from multigpu.cli.workers import cluster_for
from multigpu.exact import entries
from multigpu.runtime.monitoring.formatting import counted


def run(arguments: Namespace) -> None:
    job = Job(arguments, ["a"], ["lattice", "decimal"])
    with warnings.catch_warnings(record=True) as caught:
        a, _ = entries.read(inputs.read(arguments.a, arguments, exact=True))
    for warning in caught:
        warn(warning.message)

    with cluster_for(arguments) if _needs_workers(arguments) else nullcontext() as cluster:
        if (results := job.begin(cluster, streams=False)) is None:
            basis = mg.integer_nullspace(_placed(a) if cluster else a, lattice=arguments.lattice)
            n, count = basis.shape
            results = {"n": n, "rank": n - count, "nullity": count, "lattice": arguments.lattice}
            if arguments.output:
                job.write(basis, lambda notes: results)
            else:
                results["vectors"] = basis.T.tolist()

    with _any_number_of_digits():
        lines = (" ".join(map(str, vector)) for vector in results.get("vectors", ()))
        found = f"rank {results['rank']}: found {counted(results['nullity'], 'vector')}"
        job.report(results, found, *(() if arguments.json else lines))


def _needs_workers(arguments: Namespace) -> bool:
    """On one machine's CPU, this process is the faster."""
    if arguments.scheduler or arguments.workers or arguments.backend == "cuda":
        return True
    return arguments.backend == "auto" and bool(visible_gpus())


def _placed(a: Array) -> Array:
    """No device holds Python's integers, but as a Dask array they send the work to the workers."""
    import dask.array as da

    return mg.asarray(a) if a.dtype == np.int64 else da.from_array(a, chunks=-1, name=False)


@contextmanager
def _any_number_of_digits() -> Iterator[None]:
    before = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(before)
