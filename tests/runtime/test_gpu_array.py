"""What a notebook does with Dask arrays gives the same on GPU workers as on CPU workers."""

import os
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import scipy.special  # noqa: F401

import multigpu as mg
from multigpu.backend.select import cuda_backend, is_cupy
from multigpu.runtime.data import gpu_array
from tests.support import random

A, V = random((6, 6)), random(6)


def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


EXPRESSIONS = """
x + A; A - x; V * x; x / V[:, None]; x ** 2; 2 ** x; x > A; x + [1, 2, 3, 4, 5, 6]; -abs(x)
x + eye; eye - x; x * np.float32(2); (x > 0) & (eye == 0); np.maximum(A, x); np.exp(x) + A
x @ A; A @ x; x @ V; V @ x; x @ eye; eye @ x; x.dot(V); np.tensordot(A, x, 1); np.outer(x[0], V)
np.einsum("ij,j->i", x, V); np.where(A > 0, x, A); np.where(eye > 0, 0, x); np.clip(x, A, 1)
np.concatenate([x, A]); np.concatenate([eye, x], axis=1); np.stack([A, x]); np.vstack([x, V])
(x.T + A).sum(); (x + A).mean(axis=0) + V; x.std(axis=1) * V; x.max() + V; x.argmax(axis=0) + V
np.linalg.norm(x - A); x.cumsum(axis=0) + A; np.diag(x) + V; np.trace(x + eye); np.tril(x) + A
x[[4, 0, 2]] + V; x[:, V > 0] + 1; x[1:, ::2] + A[1:, ::2]; x.reshape(36) + A.reshape(36)
x.astype("f4") + A; (x + 1j).real + A; (x * 1j).conj().imag + A; np.roll(x, 1, 0) + A
np.diff(x) + A[:, 1:]; assigned(x, 0, V); assigned(x, np.s_[:, 1:3], A[:, :2]); np.allclose(x, A)
np.average(x, axis=0, weights=V**2); np.zeros_like(x) + A; scipy.special.erf(x) + A
"""
CASES = [case.strip() for line in EXPRESSIONS.split("\n") if line for case in line.split(";")]


def evaluated(case, x, eye):
    return eval(case, globals(), {"x": x, "eye": eye})


def failures(x):
    """All cases run, so that one report shows every one that differs."""
    found = {}
    for case in CASES:
        try:
            result = np.asarray(evaluated(case, x, da.eye(6, chunks=4)))
            np.testing.assert_allclose(result, evaluated(case, A, np.eye(6)), 1e-6, 1e-12)
        except Exception as error:
            found[case] = repr(error)[:200]
    return found


def test_dask_arrays_mix_with_numpy_s(team):
    assert failures(mg.asarray(A, chunks=(3, 4))) == {}


def test_results_mix_too(cluster):
    x = mg.solve(mg.asarray(A), np.eye(6))
    assert np.allclose(np.asarray(x @ A), np.eye(6)) and np.allclose(x.compute() @ A, np.eye(6))
    assert np.allclose(mg.expm(mg.asarray(0 * A[None])) + A, np.eye(6) + A)
    assert float((mg.eye(6) + A).sum().compute()) == pytest.approx(6 + A.sum())


@pytest.mark.gpu
def test_mixed_work_stays_on_the_gpu(no_cluster):
    with mg.start(1, backend="cuda") as cluster:
        x = mg.asarray(A, chunks=(3, 4))
        for lazy in (x + A, da.eye(6) - x, A @ x, np.concatenate([x, A]).rechunk(-1)):
            assert is_cupy(lazy.compute())
        with pytest.warns(UserWarning, match="it runs on the CPU"):
            x.map_blocks(np.asarray, meta=A[:0, :0]).compute()
            cluster.client.run(lambda: None)


@pytest.mark.gpu
def test_a_client_without_a_gpu_gets_numpy_arrays(no_cluster):
    script = """if True:
        import sys, numpy as np, multigpu as mg
        from tests.runtime.test_gpu_array import A, failures
        mg.connect(sys.argv[1])
        x = mg.asarray(A, chunks=(3, 4))
        assert type(x.compute()) is np.ndarray and type(x.sum().compute()) is np.float64
        assert not (found := failures(x)), found
    """
    with mg.start(2, backend="cuda") as cluster:
        command = [sys.executable, "-c", script, cluster.client.scheduler.address]
        subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True)


@pytest.fixture
def chunk():
    return gpu_array.wrapped(cuda_backend().asarray(A))


@pytest.mark.gpu
def test_a_computed_array_mixes_too(chunk):
    assert failures(chunk) == {}
    assert type(pickle.loads(pickle.dumps(chunk))) is type(chunk) is gpu_array.GpuArray


@pytest.mark.gpu
def test_a_host_array_that_a_call_changes_is_changed(chunk):
    added, copied, summed = np.ones((3, 6, 6))
    added += chunk
    np.copyto(copied, chunk)
    np.sum(chunk, axis=0, out=summed[0])
    assert type(added) is np.ndarray and np.array_equal(added, A + 1)
    assert np.array_equal(copied, A) and np.allclose(summed[0], A.sum(axis=0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [np.busday_count, lambda x, y: np.add.reduce(x, where=y > 0), lambda x, y: x + np.ma.array(y)],
)
def test_what_cupy_lacks_names_the_remedy(chunk, call):
    with pytest.raises(TypeError, match=r"mg\.to_numpy"):
        call(chunk, A)


def test_without_a_gpu_the_class_still_has_a_name(monkeypatch):
    monkeypatch.setattr(gpu_array, "has_gpu", lambda: False)
    assert gpu_array.GpuArray is gpu_array.Chunk
    header = {"shape": (6, 6), "dtype": "<f8", "order": "F", "multigpu-upload": True}
    arrived = gpu_array._deserialize(header, [A.tobytes("F")])
    assert np.array_equal(arrived, A) and arrived.flags.writeable
