"""Work runs where its data is: on the workers, else on a GPU, else on the CPU."""

from __future__ import annotations

from functools import cache

from multigpu.backend.protocol import Array
from multigpu.backend.select import CPU, backend_of, is_cupy
from multigpu.runtime.cluster.cluster import current_workers, gpu_cluster_is_up
from multigpu.runtime.dask_compat import meta_of
from multigpu.runtime.data.operands import is_dask
from multigpu.runtime.execution import threads
from multigpu.runtime.execution.cluster_executor import ClusterExecutor
from multigpu.runtime.execution.immediate import ProcessExecutor
from multigpu.runtime.monitoring.warning import warn

Executor = ProcessExecutor | ClusterExecutor
"""An executor runs plans, and wraps their results in the kind of array that its callers get."""

_LARGE_BYTES = 2**27


def executor_of(*operands: Array, factor: Executor | None = None) -> Executor:
    """Return the executor for these operands, and for a factor that lives on `factor`."""
    if factor is None and all(map(is_cupy, operands)):
        return ProcessExecutor(backend_of(*operands))
    if isinstance(factor, ClusterExecutor):
        return factor
    as_dask = any(map(is_dask, operands)) or bool(factor and factor.as_dask)
    if as_dask and (ranks := threads.chosen.get()):
        return ranks
    if as_dask and (team := current_workers(*operands)):
        return ClusterExecutor(team)

    backend = backend_of(*(meta_of(x) if is_dask(x) else x for x in operands))
    if factor and factor.backend is not CPU:
        if backend not in (CPU, factor.backend):
            raise ValueError("the factor and the operands are on different GPUs; move the operands")
        backend = factor.backend
    if backend is CPU and any(x.nbytes >= _LARGE_BYTES for x in operands) and gpu_cluster_is_up():
        _warn_of_cpu_once()
    return ProcessExecutor(backend, as_dask)


@cache
def _warn_of_cpu_once() -> None:
    warn(
        "this large NumPy problem runs on the CPU although GPU workers are up; "
        "put it on them with mg.asarray"
    )
