import dask.array as da
import numpy as np
import pytest
from distributed import futures_of

import multigpu as mg
from tests.support import definite, random


@pytest.mark.parametrize("shape", [(), (0,), (7,), (5, 3), (9, 9), (0, 0), (6, 4, 4), (3, 0, 2)])
@pytest.mark.parametrize("dtype", ["f4", "c16", "i2", "?"])
def test_round_trip_keeps_shape_and_dtype(lazy, shape, dtype):
    x = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    back = mg.to_numpy(lazy.put(x))
    assert type(back) is np.ndarray
    assert (back.dtype, back.shape) == (x.dtype, x.shape)
    assert np.array_equal(back, x)


def test_the_copy_is_private(lazy):
    x = lazy.xp.ones((4, 4))
    placed = mg.asarray(x)
    x[...] = 0
    assert mg.to_numpy(placed).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_any_chunks_to_any_other(lazy, order):
    x = np.asarray(random((11, 6, 7)), order=order)
    moved = mg.asarray(lazy.put(x, chunks=(4, 6, 2)), chunks=(5, 4, 7))
    assert moved.chunks == ((5, 5, 1), (4, 2), (7,))
    assert np.array_equal(mg.to_numpy(moved), x)


def test_data_too_large_for_a_graph_is_sent_to_the_workers(cluster):
    x = random((1500, 700))
    assert np.array_equal(mg.to_numpy(mg.asarray(x)), x)


def test_a_lazy_array_is_computed_onto_the_devices(cluster):
    placed = mg.asarray(da.arange(24, chunks=5).reshape(4, 6) * 2)
    kinds = cluster.client.map(lambda x: type(x).__module__, futures_of(placed))
    assert set(cluster.client.gather(kinds)) == {"cupy" if cluster.backend == "cuda" else "numpy"}
    assert np.array_equal(mg.to_numpy(placed + 1), np.arange(24).reshape(4, 6) * 2 + 1)


def test_a_stack_is_spread_evenly(team):
    holders = team.client.who_has(futures_of(mg.asarray(random((8, 3, 3)))))
    assert sorted(w for (w,) in holders.values()) == sorted(d["address"] for d in team.devices)


def test_a_square_matrix_is_already_where_its_factor_will_be(backend):
    n = 8192 if backend == "cuda" else 1024
    with mg.start(2, backend=backend) as cluster:
        a = mg.asarray(np.eye(n, dtype="f4"))
        assert a.numblocks == (1, 4)
        assert mg.Cholesky(a).logdet() == 0
        tasks = [task for task in cluster.snapshot()["tasks"] if task["operation"] == "cholesky"]
        names = {device["address"]: device["worker"] for device in cluster.devices}
        holders = {names[w] for (w,) in cluster.client.who_has(futures_of(a)).values()}
    # One GPU worker is the quickest at this size.
    assert len(holders) == (1 if backend == "cuda" else 2)
    assert {task["worker"] for task in tasks} == holders
    assert "cut" not in {task["task"] for task in tasks}


def test_batched_functions_are_lazy(cluster):
    def done():
        return sum(worker["totals"]["tasks"] for worker in cluster.snapshot()["workers"])

    a = mg.asarray(definite(3)[None].repeat(8, 0), chunks=(2, 3, 3))
    before, result = done(), mg.expm(a)
    assert done() == before
    mg.to_numpy(result)
    assert done() == before + 4
