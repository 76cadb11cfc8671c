"""Making sure that an input is Hermitian, since the dense solver reads only one triangle."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from multigpu.backend.protocol import DType
from multigpu.dense.blas.combination import combine
from multigpu.dense.blas.measures import in_range, measure, read
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.grid import Grid
from multigpu.dense.matrix.redistribution import Term, Tiled
from multigpu.dense.run import Output

_ROUNDINGS = 100
"""The two triangles may differ by so many epsilons, as those of a computed product do."""


def checked(a: Any, path: Path, dtype: DType) -> Any:
    """Return `a`, a SciPy sparse array or a dense one, unless it is not Hermitian."""
    if scipy.sparse.issparse(a):
        a = a.tocsr().astype(dtype, copy=False)
        with np.errstate(all="ignore"):  # The solver refuses NaN and infinity, and says where.
            gap = abs(a - a.conj().T).sum(axis=0).max() / (abs(a).sum(axis=0).max() or 1)
    else:
        function, cost = partial(_asymmetry, str(path)), Cost(a.shape, 2, 0)
        gap = Context.of(a, block=None).run("symmetry", function, a, cost=cost).note
    if gap > _ROUNDINGS * np.finfo(dtype).eps:
        raise ValueError(
            f"{path} is not Hermitian: it differs from its conjugate transpose by {gap:.1e} of its "
            "norm; pass --assume-a her to read only the lower triangle, or use multigpu svd"
        )
    return a


def _asymmetry(name: str, grid: Grid, given: Tiled) -> Output:
    a, _, sizes = in_range(read(grid, given, name=name))
    gap = measure(combine(grid, a.distribution, Term(a), Term(a, -1, trans="C")))
    return Output(note=gap.one_norm / (sizes.one_norm or 1))


def mirrored(a: Any, path: Path, dtype: DType) -> Any:
    """Return the Hermitian matrix that has the lower triangle of `a`."""
    if scipy.sparse.issparse(a):
        below = scipy.sparse.tril(a := a.astype(dtype, copy=False), -1)
        return (below + below.conj().T + scipy.sparse.diags_array(a.diagonal().real)).tocsr()
    function, cost = partial(_mirrored, str(path)), Cost(a.shape, 1, 0)
    context = Context.of(a, block=None)
    return context.run("symmetry", function, a, cost=cost, results=[Result(a.shape)]).arrays[0]


def _mirrored(name: str, grid: Grid, a: Tiled) -> Output:
    return Output([read(grid, a, "C", name=name).matrix])
