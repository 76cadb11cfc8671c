"""What only a GPU has: streams, other libraries' tensors, fast paths, huge arrays, transports."""

import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.select import cuda_backend
from multigpu.backend.sparse_protocol import Csr
from tests.sparse.matrices import poisson
from tests.support import backward_error, definite, eps, precise_expm, random, relative_error, wide

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_cluster")]


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


def require_memory(cupy, gigabytes):
    if cupy.cuda.runtime.memGetInfo()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free device memory")


@pytest.mark.parametrize("n", [5, 12, 20, 32, 40])
def test_expm_without_tensor_cores(cupy, monkeypatch, dtype, n):
    monkeypatch.setattr(cuda_backend(), "tensor", False)
    a = (random((9, n, n), dtype) / n**0.5).astype(dtype)
    assert relative_error(mg.expm(cupy.asarray(a)), precise_expm(a)) < 20 * eps(dtype)


@pytest.mark.parametrize("n", [7, 64, 1000, 1024, 4096, 50_000])
@pytest.mark.parametrize("axis", [0, 1])
def test_dominant_systems_stay_on_the_fast_path(cupy, monkeypatch, dtype, n, axis):
    monkeypatch.delattr("multigpu.backend.cuda.banded._solve_pivoting")
    smooth = np.sin(np.linspace(0, 9, n)) * np.arange(40)[:, None]
    spike = np.eye(40, n, 3)
    for b in (random((40, n), dtype), smooth, spike):
        b = cupy.asarray(np.ascontiguousarray(b if axis else b.T, dtype))
        for periodic in (False, True):
            for r in (0.1, 100):
                x = mg.solve_tridiagonal(-r, 1 + 2 * r, -r, b, axis=axis, periodic=periodic)
                assert cupy.isfinite(x).all()


@pytest.mark.parametrize("block", [None, 256])
def test_input_that_is_still_in_flight_on_another_stream(cupy, block):
    a, b = definite(1024), random(1024)
    busy, ready = cupy.ones((8192, 8192)), cupy.asarray(a)
    late = cupy.zeros_like(ready)
    mg.solve(ready, b, block=block)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        busy @ busy
        late[...] = ready
        x = mg.to_numpy(mg.solve(late, b, block=block))
    assert backward_error(a, x, b) < 1024 * eps(float)


@pytest.mark.parametrize("factor", [mg.Cholesky, mg.LU])
def test_look_ahead_is_free_of_races(cupy, factor):
    a = cupy.random.default_rng(0).standard_normal((6001, 6001))
    a = a @ a.T + cupy.eye(6001) if factor is mg.Cholesky else a
    b = a[:, 0]
    first, *again = (mg.to_numpy(factor(a, block=500).solve(b)) for _ in range(4))
    assert backward_error(a, first, b) < 100 * eps(float)
    assert all(np.array_equal(first, x) for x in again)


def test_pytorch_tensors(cupy):
    torch = pytest.importorskip("torch")
    a, b = random((30, 30), complex), random(30, complex)
    x = mg.solve(torch.as_tensor(a, device="cuda").conj(), torch.as_tensor(b))
    assert isinstance(x, cupy.ndarray)
    assert backward_error(a.conj(), x, b) < 30 * eps(complex)


def test_jax_arrays(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    a = random((3, 4, 4), np.float32)
    result = mg.expm(jax.numpy.asarray(a))
    assert isinstance(result, cupy.ndarray)
    assert relative_error(result, precise_expm(a)) < 20 * eps(np.float32)


@pytest.mark.parametrize(("factor", "block"), [(mg.Cholesky, None), (mg.LU, None), (mg.LU, 46_400)])
def test_a_matrix_of_more_than_2_to_the_31_entries(cupy, factor, block):
    require_memory(cupy, 36)
    n = 46_400
    u = cupy.random.default_rng(0).standard_normal(n, dtype="f4") / n**0.5
    a = cupy.outer(u, u)
    a[cupy.arange(n), cupy.arange(n)] += 1
    if factor is mg.LU:
        a = a[::-1]
    x = cupy.linspace(1, 2, n, dtype="f4")
    b = x + u * (u @ x)
    solved = factor(a, block=block).solve(b[::-1] if factor is mg.LU else b)
    assert float(abs(solved - x).max()) < 1e-3


def test_qr_and_product_of_more_than_2_to_the_31_entries(cupy):
    require_memory(cupy, 36)
    a = cupy.random.default_rng(0).standard_normal((2**23 + 1000, 256), dtype="f4")
    q, r = mg.qr(a)
    assert relative_error(mg.matmul(q.T, q), np.eye(256)) < 256 * eps("f4")
    assert relative_error(mg.matmul(q, r)[-2000:], a[-2000:]) < 256 * eps("f4")


@pytest.mark.parametrize("n", [4, 16])
def test_a_stack_of_more_than_2_to_the_31_entries(cupy, n):
    require_memory(cupy, 20)
    a, last = cupy.zeros((2**31 // n**2 + 100, n, n), "f4"), random((200, n, n), "f4") / n
    a[-200:] = cupy.asarray(last)
    assert relative_error(mg.expm(a)[-200:], precise_expm(last)) < 20 * eps("f4")


@pytest.mark.parametrize("axis", [0, 1])
def test_systems_of_more_than_2_to_the_31_unknowns(cupy, axis):
    require_memory(cupy, 20)
    count = 2**25 + 100
    b = cupy.zeros((count, 64) if axis else (64, count), "f4")
    last = random((200, 64), "f4")
    (b if axis else b.T)[-200:] = cupy.asarray(last)
    x = mg.solve_tridiagonal(1, 4, 1, b, axis=axis)
    expected = mg.solve_tridiagonal(1, 4, 1, wide(last))
    assert relative_error((x if axis else x.T)[-200:], expected) < 20 * eps("f4")


def test_a_spilled_factor_comes_back_whole():
    a, b = random((512, 512)), random(512)
    with mg.start(2, backend="cuda", device_memory_limit=200_000) as cluster:
        with mg.LU(mg.asarray(a), block=64) as f:
            x = f.solve(b)
            assert all(cluster.client.run(lambda dask_worker: len(dask_worker.data.host)).values())
        assert backward_error(a, x, b) < 512 * eps(float)


def test_workers_that_cannot_share_memory_go_through_the_host():
    a, b = random((512, 512)), random(512)
    with mg.start(2, backend="cuda", rmm_async=True) as cluster:
        assert backward_error(a, mg.solve(mg.asarray(a), b, block=128), b) < 512 * eps(float)
        received = [worker["received"] for worker in cluster.snapshot()["workers"]]
    assert all(routes["host"] and not routes["ipc"] for routes in received)


def test_a_transfer_that_does_not_fit_raises_rather_than_hangs():
    def refuse_to_receive():
        def redeem(ticket):
            return cuda_backend().xp.empty(10**13, "u1")

        cuda_backend().ipc.redeem = redeem

    with mg.start(2, backend="cuda", stall_timeout=30) as cluster:
        cluster.client.run(refuse_to_receive)
        with pytest.raises(mg.OutOfMemoryError):
            mg.asarray(mg.asarray(np.eye(64), chunks=(16, 64)), chunks=(64, 16))


def test_ucx(monkeypatch):
    pytest.importorskip("distributed_ucxx")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    a, b = random((512, 512)), random(512)
    with pytest.warns(UserWarning, match="every network interface"):
        cluster = mg.start(2, backend="cuda", protocol="ucx")
    with cluster:
        assert backward_error(a, mg.solve(mg.asarray(a), b, block=128), b) < 512 * eps(float)
        assert all(worker["received"]["ucx"] for worker in cluster.snapshot()["workers"])


def test_a_large_numpy_problem_beside_gpu_workers_warns_once(recwarn):
    with mg.start(1, backend="cuda"):
        for _ in range(2):
            mg.solve_tridiagonal(1, 4, 1, np.ones((2**14, 2**10)))
    assert sum("mg.asarray" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_fused_paths_need_no_more_memory_than_their_result(cupy, axis):
    field, pool = cupy.ones((128, 128, 128)), cupy.cuda.MemoryPool()
    for call in (
        lambda: mg.solve_tridiagonal(1, 4, 1, field, axis=axis),
        lambda: mg.solve_tridiagonal(1, cupy.full(128, 4.0), 1, field, axis=axis, periodic=True),
        lambda: mg.solve_pentadiagonal(1, 1, 6, 1, 1, field, axis=axis),
        lambda: mg.expm(field.reshape(-1, 16, 16)),
    ):
        with cupy.cuda.using_allocator(pool.malloc):
            call()
        assert field.nbytes <= pool.total_bytes() < 1.05 * field.nbytes
        pool.free_all_blocks()


def test_a_sparse_product_follows_the_current_stream(cupy):
    m = poisson(30)
    backend, a = cuda_backend(), Csr(*map(cupy.asarray, (m.indptr, m.indices, m.data)), 900)
    backend.sparse.multiply(a, a)
    busy = cupy.ones((4096, 4096))
    busy @ busy, a.data + 1
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(10):  # The values are ready only after these.
            busy @ busy
        c = backend.sparse.multiply(a._replace(data=2 * a.data), a)
        assert abs(backend.sparse.export(c).get() - 2 * m @ m).max() == 0
