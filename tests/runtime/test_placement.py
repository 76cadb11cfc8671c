"""Who holds what, and what passes through the client."""

import gc

import dask.array as da
import numpy as np
import pytest
from distributed import Client, WorkerPlugin

import multigpu as mg
from multigpu.runtime.data.payload import DevicePayload
from multigpu.runtime.layout import Layout
from tests.support import backward_error, definite, eps, eventually, stored_keys


class Census(WorkerPlugin):
    """The most bytes of input chunks, and of factor columns, that a worker ever stored at once."""

    name = "census"

    def setup(self, worker):
        self.worker, self.most = worker, {"input": 0, "factor": 0}

    def transition(self, key, start, finish, **kwargs):
        held = {"input": {}, "factor": {}}
        for name in list(self.worker.state.tasks):
            value = self.worker.data.get(name)
            if isinstance(value, DevicePayload) and "cut" not in name[0]:
                held["factor"].update({id(array): array.nbytes for array in value.arrays()})
            elif hasattr(value, "nbytes"):
                held["input"][name] = value.nbytes
        self.most = {kind: max(self.most[kind], sum(held[kind].values())) for kind in held}


@pytest.mark.parametrize("chunks", [(32, 512), (128, 128), (512, 16)])
def test_no_worker_holds_the_whole_matrix_or_factor(team, monkeypatch, chunks):
    gc.collect()
    assert eventually(lambda: not stored_keys(team))
    matrix, workers = definite(512), len(team.devices)
    a, b = mg.asarray(matrix, chunks=chunks), da.ones(512, chunks=128)
    team.client.register_plugin(Census())
    gathered, gather = [], Client.gather

    def spy(self, futures, *args, **kwargs):
        gathered.extend(futures)
        return gather(self, futures, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "gather", spy)
        patch.delattr(Client, "scatter")
        x = mg.solve(a, b, block=16)
    most = team.client.run(lambda dask_worker: dask_worker.plugins["census"].most).values()
    team.client.unregister_worker_plugin("census")

    share, panel = a.nbytes / workers, 512 * 16 * 8
    assert all(share <= held["input"] <= share + 4 * b.nbytes for held in most)
    assert all(share <= held["factor"] <= share + 4 * panel for held in most)
    assert [future.result() for future in gathered] == [None]  # no suspicion of ill conditioning
    assert backward_error(matrix, x, np.ones(512)) < 512 * eps(float)


def test_columns_are_dealt_in_turn():
    layout = Layout.cyclic((5, 9), 2, "abc")
    assert layout.edges == (0, 2, 4, 5, 7, 9)
    assert layout.panels == 3
    assert [layout.owner(j) for j in range(layout.count)] == list("abcab")
    assert layout.shares(range(layout.count))["b"] == [1, 4]


def test_a_small_matrix_is_not_worth_spreading_unless_asked():
    assert Layout.choose((100, 100), "cuda", "abcd").workers == ("a",)
    assert Layout.choose((100, 100), "cuda", "abcd", block=10).workers == tuple("abcd")
    assert Layout.choose((50_000, 50_000), "cuda", "abcd").workers == tuple("abcd")


def test_a_lone_gpu_takes_the_last_columns_at_once():
    assert Layout.choose((14_000, 14_000), "cuda", "a").widths == (2048, 2048, 9904)
    assert Layout.choose((5000, 7500), "cuda", "a").widths == (5000, 2048, 452)
