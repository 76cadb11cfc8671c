"""python -m benchmarks [SUITE ...] [--out FOLDER], or --docs to rewrite the tables."""

import argparse
import importlib
from pathlib import Path

import dask

from benchmarks import harness, tables

SUITES = {
    "dense": "dense.in_process",
    "dense_dask": "dense.through_dask",
    "grid_peer": "grids.on_one_gpu",
    "qr_matmul": "qr_matmul.through_dask",
    "int8": "int8.through_dask",
    "int8_accuracy": "int8.accuracy",
    "int8_in_process": "int8_gains.in_process",
    "int8_on_workers": "int8_gains.on_workers",
    "spectral": "spectral.through_dask",
    "grid_eigh": "grids.eigh_on_one_gpu",
    "few_pairs": "subsets.eigenpairs",
    "few_triplets": "subsets.triplets",
    "spin_chain": "spin_chain.in_process",
    "reductions": "reductions.in_process",
    "mixed": "mixed.in_process",
    "transfers": "transfers.through_dask",
    "beyond_memory": "beyond_memory.through_dask",
    "larger_than_gpu": "beyond_memory.larger_than_the_gpu",
    "first_calls": "first_calls.in_process",
    "expm": "expm.in_process",
    "expm_sizes": "expm.every_size",
    "expm_accuracy": "expm_accuracy.in_process",
    "stacks": "stacks.headlines",
    "stack_sizes": "stacks.every_size",
    "simulations": "simulations.in_process",
    "autograd": "autograd.in_process",
    "cpu": "cpu.in_process",
    "growth": "growth.on_cpu",
    "sparse": "sparse.solvers",
    "sparse_formats": "sparse_formats.in_process",
    "sparse_cpu": "sparse_cpu.through_dask",
    "multigrid": "multigrid.in_process",
    "multigrid_iterations": "sparse_cpu.iterations",
    "sparse_set_up": "sparse.set_up",
    "banded": "banded.in_process",
    "batched_dask": "batched_dask.through_dask",
    "exact": "exact.in_process",
    "faults": "faults.on_gpu_workers",
    "faults_cpu": "faults_cpu.on_cpu_workers",
    "monitor": "monitor.through_dask",
    "streaming": "streaming.through_dask",
    "kernel_times": "kernel_times.in_process",
    "int8_times": "kernel_times.of_int8",
    "int8_projection": "projection.suites.with_int8",
    "lone_rank": "projection.lone_rank.on_gpu",
    "projection_check": "projection.suites.check",
    "projection": "projection.suites.projection",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--out", type=Path, default=harness.RESULTS)
    parser.add_argument("--docs", action="store_true", help="only rewrite the tables of the docs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if arguments.docs:
        tables.PAGE.write_text(tables.updated_page())
        return
    for suite in arguments.suites or SUITES:
        name, function = SUITES[suite].rsplit(".", 1)
        module = importlib.import_module(f"benchmarks.{name}")
        with dask.config.set({"multigpu.int8": suite.startswith("int8")}):
            rows = list(getattr(module, function)())
        harness.save(arguments.out, suite, getattr(module, "device", harness.gpu_name)(), rows)


if __name__ == "__main__":
    main()
