"""Which workers and which grid an operation gets, and what passes through the client."""

import math
import pickle

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import multigpu as mg
from multigpu.dense.factorizations import qr
from multigpu.runtime.execution.cost_model import Device
from multigpu.runtime.execution.placement import Demand, Resources, place
from tests.support import backward_error, definite, eps


@pytest.mark.parametrize("chunks", [(32, 512), (128, 128), (512, 16)])
def test_the_matrix_never_passes_through_the_client(team, monkeypatch, chunks):
    matrix = definite(512)
    a, b = mg.asarray(matrix, chunks=chunks), da.ones(512, chunks=128)
    gathered, gather = [], Client.gather

    def spy(self, futures, *args, **kwargs):
        gathered.extend(futures)
        return gather(self, futures, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "gather", spy)
        patch.delattr(Client, "scatter")
        x = mg.solve(a, b, block=16)
    assert 0 < len(pickle.dumps([future.result() for future in gathered])) < 200
    assert backward_error(matrix, x, np.ones(512)) < 512 * eps(float)


def test_each_worker_keeps_its_share_of_a_factor(team):
    count = len(team.devices)
    with mg.LU(mg.asarray(definite(64), chunks=(64, 8)), block=8) as f:
        assert list(f._held().values()) == [64 * 64 * 8 // count] * count


def gpus(count, per_host=8, *, nvlink=True, rack="", workers_each=1, capacity=70e9):
    devices = {
        f"{i}.{k}": Device(host := f"host {i // per_host}", f"gpu {i}", rack or host * nvlink)
        for k in range(workers_each)
        for i in range(count)
    }
    return Resources("cuda", devices, int(capacity))


def grid_for(resources, n, block=None, style="pivoted"):
    flops = n**3 / 3 * (2 if style == "pivoted" else 1)
    return place(resources, Demand((n, n), 8 * n * n, style, flops), block).grid


def test_the_grid_follows_the_method_the_hosts_and_the_links():
    assert grid_for(gpus(8), 131072) == (1, 8)
    assert grid_for(gpus(8), 131072, style="cubic") == (4, 2)
    assert grid_for(gpus(4), 131072, style="cubic") == (1, 4)
    assert grid_for(gpus(32), 131072, style="cubic") == (8, 4)
    assert grid_for(gpus(64), 500_000) == (8, 8)


def test_a_rack_that_nvlink_joins_counts_as_one_host():
    demand = Demand((131072, 131072), style="pivoted", flops=2 / 3 * 131072**3)
    assert place(gpus(64, per_host=4, rack="rack"), demand, None)[1:3] == ((1, 64), 512)
    assert place(gpus(16, per_host=4, rack="rack"), demand, None).grid == (1, 16)
    assert place(gpus(64, per_host=4), demand, None).grid[0] == 4


def test_a_grid_column_lies_within_one_host():
    resources = gpus(16, per_host=4)
    shuffled = resources._replace(devices=dict(sorted(resources.devices.items())))
    placement = place(shuffled, Demand((300_000, 300_000)), None)
    hosts = np.reshape([resources.devices[w].host for w in placement.workers], (4, 4))
    assert placement.grid == (4, 4) and (hosts == hosts[:, :1]).all()


def test_fewer_workers_are_used_where_more_would_be_slower():
    assert grid_for(gpus(8), 4096) == (1, 1)
    assert grid_for(gpus(16), 49152) == (1, 8)
    assert grid_for(gpus(8), 32768, style="cubic") == (4, 2)
    assert grid_for(gpus(8, nvlink=False), 32768, style="cubic") == (1, 1)
    assert grid_for(gpus(1, workers_each=4), 49152) == (1, 1)
    assert grid_for(gpus(2, workers_each=2), 49152) == (1, 2)


def test_memory_or_a_block_takes_more_workers():
    assert grid_for(gpus(1, workers_each=4, capacity=10e9), 49152) == (1, 4)
    assert math.prod(grid_for(gpus(4), 100, block=10)) == 4


@pytest.mark.parametrize(("capacity", "block"), [(15e9, 2048), (27e9, 4096)])
def test_qr_takes_wide_blocks_only_where_their_buffers_fit(capacity, block):
    resources = gpus(1, workers_each=4, capacity=capacity)._replace(grid=(2, 2))
    cost, dtype = qr.cost_of((32768, 32768), None), np.dtype(float)
    placement = place(resources, cost.demand(dtype), None)
    assert placement.block == block
    assert cost.bytes_on_a_rank(placement, dtype, [], [])[0] < capacity


def test_a_lone_worker_is_the_one_that_has_the_matrix():
    assert place(gpus(4), Demand((100, 100)), None, ["2.0"]).workers == ("2.0",)


@pytest.mark.parametrize("grid", [(2, 2), (0, 2), (2,), "12", (1.0, 2)])
def test_a_grid_must_fit_its_workers(team, grid):
    with pytest.raises(ValueError, match="grid"), team.using(2, grid=grid):
        pass


def test_a_factor_keeps_its_grid_after_the_block(team):
    a = definite(9)
    with team.using(2, grid=(2, 1)):
        f = mg.Cholesky(mg.asarray(a))
    assert (f.grid, mg.Cholesky(mg.asarray(a)).grid, mg.Cholesky(a).grid) == (
        (2, 1),
        (1, 1),
        (1, 1),
    )
    assert backward_error(a, f.solve(a), a) < 9 * eps(float)
