"""The lowest states of an open Heisenberg chain in float64, on CuPy's matrices.

An error is the largest residual of a pair, relative to the matrix's 2-norm. Both aim at 1e-8.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupyx.scipy.sparse import csr_matrix
from cupyx.scipy.sparse.linalg import eigsh

import multigpu as mg
from benchmarks.harness import free_gpu_memory, measure, row

STATES, RTOL = 6, 1e-8


def hamiltonian(spins: int, *, balanced: bool) -> Any:
    """A state's bits are its spins. With `balanced`, only the states with half of them up."""
    states = cupy.arange(2**spins, dtype=np.int32)
    if balanced:
        states = states[sum(states >> i & 1 for i in range(spins)) == spins // 2]
    bonds = [states >> i & 3 for i in range(spins - 1)]
    # Exchanging two unlike neighbours lowers or raises the state's number, and columns must ascend.
    lower = [cupy.where(bond == 2, states - (1 << i), -1) for i, bond in enumerate(bonds)]
    upper = [cupy.where(bond == 1, states + (1 << i), -1) for i, bond in enumerate(bonds)]
    columns = cupy.stack([*lower[::-1], states, *upper], axis=1)
    counts = sum((x >= 0).astype(np.int32) for x in lower + upper)
    indptr = cupy.concatenate([cupy.zeros(1, np.int32), cupy.cumsum(counts + 1, dtype=np.int32)])
    indices = cupy.searchsorted(states, columns[columns >= 0]).astype(np.int32)
    data = cupy.full(len(indices), 0.5)
    data[indptr[:-1] + sum(x >= 0 for x in lower)] = (spins - 1) / 4 - counts / 2
    return csr_matrix((data, indices, indptr), shape=(len(states),) * 2)


def _error(a: Any, found: list[Any], pairs: tuple[Any, Any]) -> float:
    """The ground state's energy is the norm. Its eigenvalues are added to `found`."""
    w, v = pairs
    found.append(np.sort(w.get()))
    residuals = [cupy.linalg.norm(a @ v[:, i].copy() - w[i] * v[:, i]) for i in range(len(w))]
    return float(max(residuals)) / abs(found[-1][0])


def in_process(spins: int = 24) -> Iterator[dict]:
    for balanced in (False, True):
        a, found = hamiltonian(spins, balanced=balanced), []
        free_gpu_memory()
        timed = partial(measure, error=partial(_error, a, found), repeats=3)
        ours = timed(partial(mg.sparse.eigsh, a, STATES, rtol=RTOL))
        theirs = timed(partial(eigsh, a, STATES, which="SA", tol=RTOL * abs(found[0][0])))
        print(found)
        note = ""
        if not np.allclose(*found, rtol=1e-6):
            note = "the peer's eigenvalues are not the lowest: it misses copies of repeated ones"
        space = "half of them up" if balanced else "all states"
        work = f"the lowest {STATES} states of {spins} spins, {space}, n={a.shape[0]:,}"
        yield row(work, ours, "CuPy's eigsh", theirs, note=note)
