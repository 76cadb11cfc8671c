"""The places where a test can run. Those that need a GPU are skipped where there is none."""

import gc
import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed.utils import get_mp_context
from hypothesis import HealthCheck, settings

import multigpu as mg
from multigpu.backend.cuda.driver import visible_gpus
from multigpu.backend.select import CPU, cuda_backend
from multigpu.runtime.execution.threads import thread_ranks

IN_PROCESS = ["numpy", "cupy"]
WITHOUT_CLIENT = ["dask_numpy", "dask_cupy"]
SEVERAL_WORKERS = ["cpu2", "cuda2", "cuda4"]
CLUSTERS = [*SEVERAL_WORKERS, "cuda1"]
FOUR_WORKERS = ["cpu4", "cuda4", "nccl_cuda4"]
GRIDS = [f"{xp}_{grid}" for xp in IN_PROCESS for grid in ("1x3", "3x1", "2x2", "3x2", "4x4")]
PLACES = IN_PROCESS + WITHOUT_CLIENT + CLUSTERS
NO_MATRIX = "is not in the folder that MULTIGPU_MATRICES names"
START_METHOD = "distributed.worker.multiprocessing-method"
# Dask's sampling of its own threads and event loops doubles the cost of a small cluster.
UNPROFILED = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def needs_gpu(name):
    return "cu" in name


def parameters(names):
    return [pytest.param(name, marks=[pytest.mark.gpu] * needs_gpu(name)) for name in names]


@dataclass
class Place:
    name: str
    cluster: mg.Cluster | None

    @property
    def on_gpu(self):
        return needs_gpu(self.name)

    @property
    def xp(self):
        return __import__("cupy") if self.on_gpu else np

    def put(self, x, chunks="auto"):
        if self.cluster:
            return mg.asarray(x, chunks=chunks)
        x = self.xp.asarray(x)
        return mg.asarray(x, chunks=chunks) if self.name not in IN_PROCESS else x


@contextmanager
def on_one_core():
    """Threads that take turns at the GIL use half the time if they do not wake another core."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {psutil.Process().cpu_num()})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def on_threads(grid, on_gpu=False, **options):
    """Dense work on Dask arrays runs on a grid of threads inside the block."""
    close_cluster()
    with (
        nullcontext() if on_gpu else on_one_core(),
        thread_ranks(grid, partial(_backend_at, on_gpu), **options) as executor,
    ):
        yield executor


@cache
def _backend_at(on_gpu, index):
    """Tests share these, since each one's library handles hold device memory until closed."""
    return type(cuda_backend())(0) if on_gpu else CPU


_running = []


def close_cluster():
    while _running:
        _running.pop().close()


def enter(name):
    name = name.removeprefix("nccl_")
    if name not in CLUSTERS + FOUR_WORKERS:
        close_cluster()
        return Place(name, None)
    _running[:] = [mg.start(int(name[-1]), backend=name[:-1])]
    return Place(name, _running[0])


@pytest.fixture(params=parameters(PLACES))
def place(request):
    return enter(request.param)


@pytest.fixture(params=parameters(IN_PROCESS))
def here(request):
    return enter(request.param)


@pytest.fixture(params=parameters(WITHOUT_CLIENT + CLUSTERS))
def lazy(request):
    return enter(request.param)


@pytest.fixture(params=parameters(CLUSTERS))
def cluster(request):
    return enter(request.param).cluster


@pytest.fixture(params=parameters(SEVERAL_WORKERS))
def team(request):
    return enter(request.param).cluster


@contextmanager
def two_by_two(name):
    """Four workers as a square grid. Those that share a GPU may be made to use NCCL."""
    cluster = enter(name).cluster
    with dask.config.set({"multigpu.nccl": "nccl" in name}), cluster.using(4, grid=(2, 2)):
        yield cluster


@pytest.fixture(params=parameters(FOUR_WORKERS))
def square(request):
    with two_by_two(request.param) as cluster:
        yield cluster


@pytest.fixture(params=parameters(GRIDS + FOUR_WORKERS))
def grid(request):
    """The shape of the grid that dense work runs on: one of threads, or of four workers."""
    name = request.param
    shape = (2, 2) if name in FOUR_WORKERS else (int(name[-3]), int(name[-1]))
    with two_by_two(name) if name in FOUR_WORKERS else on_threads(shape, needs_gpu(name)):
        yield shape


@pytest.fixture(params=parameters(["own_cpu", "own_cuda"]))
def backend(request):
    """For a test that starts its own cluster."""
    close_cluster()
    return request.param.removeprefix("own_")


@pytest.fixture
def two(backend):
    """Workers of the test's own, for it to harm."""
    with mg.start(2, backend=backend, stall_timeout=30) as cluster:
        yield cluster


@pytest.fixture
def no_cluster():
    close_cluster()


@pytest.fixture
def spawned():
    """Workers start as a user's do, in a new interpreter, and so take seconds to come back."""
    with dask.config.set({START_METHOD: "spawn"}):
        yield


@pytest.fixture
def unprofiled(monkeypatch):
    """For the clusters that other processes start."""
    if not visible_gpus():
        for name, value in UNPROFILED.items():
            monkeypatch.setenv(name, value)


@pytest.fixture(params=["float32", "float64", "complex64", "complex128"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def public_matrix():
    """The path of a SuiteSparse matrix; docs/development.md says which are used."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MULTIGPU_MATRICES", default))

    def path(name):
        if not (folder / f"{name}.mtx").exists():
            pytest.skip(f"{name}.mtx {NO_MATRIX}")
        return folder / f"{name}.mtx"

    return path


def pytest_configure():
    """Without a GPU, workers are forked from a process that has imported their libraries."""
    if not visible_gpus():
        gc.set_threshold(20_000)
        dask.config.update(dask.config.config, dask.config.collect_env(UNPROFILED))
        dask.config.set({START_METHOD: "forkserver"})
        get_mp_context().set_forkserver_preload(["tests.preload"])


def pytest_collection_finish():
    """The modules and the tests live to the end, so the collector need not visit them again."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Tests that share a cluster run together, so that it starts once."""

    def cluster_of(item):
        values = getattr(item, "callspec", None) and item.callspec.params.values()
        names = (v for v in values or () if isinstance(v, str) and v in CLUSTERS + FOUR_WORKERS)
        return next(names, "").removeprefix("nccl_")

    items.sort(key=cluster_of)
    if not visible_gpus():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_terminal_summary(terminalreporter):
    """It reads the reports, since under xdist the tests ran in other processes."""
    reasons = [report.longrepr[-1] for report in terminalreporter.stats.get("skipped", [])]
    missing = [x.removesuffix(NO_MATRIX).split()[-1] for x in reasons if x.endswith(NO_MATRIX)]
    if missing:
        terminalreporter.section("public matrices", yellow=True)
        terminalreporter.line(
            f"Test cases skipped because a public matrix is absent: {len(missing)}. "
            f"They need {', '.join(sorted(set(missing)))}.\n"
            "Download the matrices that docs/development.md lists from the SuiteSparse Matrix "
            "Collection, and set MULTIGPU_MATRICES to the folder of their .mtx files."
        )


def pytest_sessionfinish():
    close_cluster()
