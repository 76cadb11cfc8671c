import dask.array as da
import numpy as np
import pytest
from distributed import WorkerPlugin

import multigpu as mg
from multigpu.backend.select import cuda_backend

LIMIT = 2**26


class MostStored(WorkerPlugin):
    name = "most"

    def setup(self, worker):
        self.worker, self.bytes = worker, 0

    def transition(self, key, start, finish, **kwargs):
        self.bytes = max(self.bytes, self.worker.state.nbytes)


def test_a_batch_ten_times_the_limit_streams_through(backend):
    count, chunk = 10 * LIMIT // 512, LIMIT // 8 // 512
    shear = da.zeros((count, 8, 8), chunks=(chunk, 8, 8)) + np.eye(8, k=7)
    with mg.start(1, backend=backend, device_memory_limit=LIMIT) as cluster:
        cluster.client.register_plugin(MostStored())
        x = mg.solve_tridiagonal(0, 2, 0, mg.expm(shear))
        assert mg.to_numpy(x.sum()) == 4.5 * count
        (most,) = cluster.client.run(lambda dask_worker: dask_worker.plugins["most"].bytes).values()
        assert 0 < most <= LIMIT
        if backend == "cuda":
            peak = cluster.client.run(
                lambda: cuda_backend().pool.statistics.allocation_counts.peak_bytes
            )
            assert max(peak.values()) <= LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-2, 1:], np.s_[:1, ::3], np.s_[0]])
@pytest.mark.parametrize("shape", [(2001, 3001), (2, 4_000_001)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_host_arrays_arrive_whole(shape, view, order):
    x = np.arange(np.prod(shape), dtype=float).reshape(shape, order=order)[view]
    assert np.array_equal(cuda_backend().asarray(x).get(), x)
