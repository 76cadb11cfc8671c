"""The names of operations and tasks are public, because users filter their traces by them."""

import dask
import numpy as np

import multigpu as mg
from tests.sparse.matrices import poisson
from tests.support import random

RELEASED = {
    "TriangularSolver": "analyse block count ghosts halo tally triangle",
    "asarray": "block ghosts halo tally",
    "color": (
        "add block count ghosts halo label merge ones part pick "
        "tally to_host triangle turn whole_rows"
    ),
    "diagonal": "diagonal",
    "expm_multiply": "block ghosts halo iterate note tally x",
    "from_row_blocks": "block compress count cut ghosts halo tally",
    "gather": "gather",
    "gmres": "loop note x",
    "ic0": "ic0",
    "ilu0": "ilu0",
    "jacobi": "jacobi",
    "precondition": "apply",
    "prune": "block count ghosts halo histogram prune tally",
    "scale": "scale",
    "sddmm": "pick sample share",
    "shift": "shift",
    "solve_pentadiagonal": "solve_block",
    "solve_tridiagonal": "ends finish join piece solve_block tie",
    "sparse_add": "add block count ghosts halo tally whole_rows",
    "sparse_matmul": "block count ghosts halo join multiply pick share tally times whole_rows",
    "to_scipy": "rows_on_host",
    "todense": "scatter",
    "transpose": "block count ghosts halo merge part tally turn",
    "triangular_solve": "pick substitute unbox",
    "vdot": "whole_rows with_dense with_sparse",
}


def test_traces_keep_the_released_names(team):
    m, b, x = poisson(6), random(36), random((36, 36))
    bands = [mg.asarray(random((4, 36)), chunks=chunks) for chunks in ((2, 36), (4, 18))]
    with mg.trace() as t:
        a = mg.sparse.asarray(m)
        mg.sparse.from_row_blocks([dask.delayed(m[:5]), dask.delayed(m[5:])])
        (2 * a + a.T @ a).to_scipy(), a @ b, a.diagonal(), a.todense()
        mg.sparse.sddmm(a, x, x), mg.sparse.gather(a, x), mg.sparse.prune(a, fraction=0.5)
        mg.sparse.vdot(a, a), mg.sparse.vdot(a, x), mg.sparse.color(a)
        mg.sparse.jacobi(a).solve(b), mg.sparse.ic0(a).shift
        mg.sparse.solve(a, b, method="gmres", preconditioner=mg.sparse.ilu0(a))
        mg.sparse.TriangularSolver(a).solve(b)
        for sides in bands:
            mg.to_numpy(mg.solve_tridiagonal(1, 4, 1, sides))
        mg.solve_pentadiagonal(1, 1, 6, 1, 1, np.ones(9))
        mg.sparse.expm_multiply(m, b)
    frame = t.to_frame()
    found = set(zip(frame.operation, frame.task, strict=True))
    expected = {(name, task) for name, tasks in RELEASED.items() for task in tasks.split()}
    # Whether the rows of a result must be cut again depends on the number of workers.
    optional = {(name, "cut") for name in RELEASED} - expected
    assert {pair for pair in found if pair[0] != "transfer"} - optional == expected
