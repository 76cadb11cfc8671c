"""Sparse matrices across the workers. The names in `__all__` are public; the modules are not."""

from multigpu.sparse.krylov.exponential import expm_multiply
from multigpu.sparse.krylov.solving import Solution, solve
from multigpu.sparse.matrix.array import SparseArray
from multigpu.sparse.matrix.building import asarray, from_row_blocks
from multigpu.sparse.matrix.labels import color
from multigpu.sparse.matrix.pruning import prune
from multigpu.sparse.matrix.sampling import gather, scatter, sddmm, vdot
from multigpu.sparse.preconditioners.preconditioner import Preconditioner, ic0, ilu0, jacobi
from multigpu.sparse.preconditioners.triangular import TriangularSolver

__all__ = [
    "Preconditioner",
    "Solution",
    "SparseArray",
    "TriangularSolver",
    "asarray",
    "color",
    "expm_multiply",
    "from_row_blocks",
    "gather",
    "ic0",
    "ilu0",
    "jacobi",
    "prune",
    "scatter",
    "sddmm",
    "solve",
    "vdot",
]


def __dir__() -> list[str]:
    return __all__
