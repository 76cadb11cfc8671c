"""Dense tests also run on a grid of threads, wherever they would run on a Dask array."""

import os

import pytest

from tests.conftest import PLACES, Place, enter, needs_gpu, on_threads, parameters

GRIDS = os.environ.get("MULTIGPU_GRIDS", "3x2").split(",")
THREADS = [f"{kind}_threads_{grid}" for kind in ("numpy", "cupy") for grid in GRIDS]


@pytest.fixture(params=parameters(PLACES + THREADS))
def place(request):
    if request.param not in THREADS:
        yield enter(request.param)
        return
    grid = tuple(map(int, request.param.split("_")[-1].split("x")))
    with on_threads(grid, needs_gpu(request.param)):
        yield Place(request.param, None)
