"""What a call reserves on each rank, against what a GPU would allocate for it."""

import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.cpu.backend import CpuBackend
from multigpu.backend.protocol import Event
from multigpu.dense import run
from multigpu.dense.blas import permutation
from multigpu.dense.factorizations import householder
from multigpu.dense.matrix import redistribution
from multigpu.runtime.comm import messages
from multigpu.runtime.execution.threads import thread_ranks
from tests.conftest import close_cluster
from tests.support import definite, random

N, BLOCK = 256, 32
CALLS = {
    "Cholesky": mg.Cholesky,
    "LU": mg.LU,
    "QR": mg.QR,
    "LDL": mg.LDL,
    "matmul": lambda a, block: mg.matmul(a, a, block=block),
}


class KeepingBackend(CpuBackend):
    """Counts its arrays, and keeps those of a step until the step ends, as the GPU's streams do."""

    def __init__(self):
        self.live = self.peak = 0
        self.xp, self._keep = CountingNumpy(self), None

    def counted(self, x):
        owner = x if x.base is None else x.base
        self._add(owner.nbytes)
        weakref.finalize(owner, self._add, -owner.nbytes)
        if self._keep is not None:
            self._keep.append(owner)
        return x

    def _add(self, nbytes):
        self.live += nbytes
        self.peak = max(self.peak, self.live)

    def empty(self, *args):
        return self.counted(CpuBackend.empty(*args))

    packed = empty

    @contextmanager
    def stream(self, name, *, after=(), keep=None):
        outer, self._keep = self._keep, self._keep if keep is None else keep
        yield Event()
        self._keep = outer


class CountingNumpy:
    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        function = getattr(np, name)
        if name not in ("abs", "empty", "empty_like", "eye", "zeros"):
            return function
        return lambda *args, **options: self._backend.counted(function(*args, **options))


@pytest.mark.parametrize("grid", [(1, 4), (4, 1), (2, 2), (2, 4)], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_no_rank_allocates_more_than_was_reserved(monkeypatch, name, grid):
    # The limits shrink with the matrix, which stands for one of order 32,768.
    monkeypatch.setitem(householder.BY_PRODUCTS_FROM, "cpu", 1)
    monkeypatch.setattr(messages, "LENT_BYTES", 64)
    for module in (permutation, redistribution):
        monkeypatch.setattr(module, "_BUFFER_BYTES", 4 * N * BLOCK)
    needs, real = set(), run.run
    monkeypatch.setattr(run, "run", lambda *args: needs.add(args[2].need) or real(*args))

    a = random((N, N)) if name == "LU" else definite(N)  # Swapped rows need buffers too.
    close_cluster()
    with thread_ranks(grid, lambda _: KeepingBackend()) as executor:
        CALLS[name](mg.asarray(a, chunks=(N, BLOCK)), block=BLOCK)
    (need,), peak = needs, max(backend.peak for backend in executor.backends)
    assert need / 2 < peak <= need
