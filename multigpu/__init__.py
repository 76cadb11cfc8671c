"""Linear algebra across GPUs, from a notebook or a batch job.

The names in `__all__` are the whole public interface; the subpackages are internal.
"""

from multigpu.batched.banded import solve_pentadiagonal, solve_tridiagonal
from multigpu.batched.expm import expm, expm_frechet
from multigpu.dense.cholesky import Cholesky, cholesky
from multigpu.dense.lu import LU, lu
from multigpu.dense.solve import solve, solve_triangular
from multigpu.errors import (
    FormatError,
    IllConditionedWarning,
    MultiGPUError,
    NotPositiveDefiniteError,
    OutOfMemoryError,
    SingularMatrixError,
    WorkerLostError,
)
from multigpu.runtime.arrays import asarray, to_numpy
from multigpu.runtime.cluster import Cluster
from multigpu.runtime.launch import connect, start

__version__ = "0.1.0"

__all__ = [
    "LU",
    "Cholesky",
    "Cluster",
    "FormatError",
    "IllConditionedWarning",
    "MultiGPUError",
    "NotPositiveDefiniteError",
    "OutOfMemoryError",
    "SingularMatrixError",
    "WorkerLostError",
    "asarray",
    "cholesky",
    "connect",
    "expm",
    "expm_frechet",
    "lu",
    "solve",
    "solve_pentadiagonal",
    "solve_triangular",
    "solve_tridiagonal",
    "start",
    "to_numpy",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
