"""What holds for every format, and for both of those that the workers read and write."""

import errno
import os
import resource
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import zarr

import multigpu as mg
from multigpu.backend.select import is_cupy
from multigpu.files import formats
from multigpu.files.npy import NpyFile, NpyTarget
from multigpu.files.zarr_reader import ZarrFile
from multigpu.files.zarr_writer import ZarrTarget
from tests.support import eventually, random, relative_error, stored_keys

BINARY = [".npy", ".zarr"]


def by_its_own_library(path):
    return np.load(path) if path.suffix == ".npy" else zarr.open_array(path, mode="r")[...]


@pytest.mark.parametrize("ending", formats.DENSE)
def test_every_digit_comes_back(here, tmp_path, ending, dtype):
    x = random((5, 3), dtype) * np.array([1e-30, 1, 1e30], dtype)
    x[0] = np.nan, -np.inf, -0.0
    mg.save(tmp_path / f"x{ending}", here.put(x))
    np.testing.assert_array_equal(mg.to_numpy(mg.load(tmp_path / f"x{ending}")), x)


@pytest.mark.parametrize("ending", formats.DENSE)
def test_large_integers_and_vectors_come_back(no_cluster, tmp_path, ending):
    mg.save(tmp_path / f"x{ending}", [2**62 + 1, -3, 0])
    assert mg.to_numpy(mg.load(tmp_path / f"x{ending}")).ravel().tolist() == [2**62 + 1, -3, 0]


@pytest.mark.parametrize("ending", BINARY)
def test_any_shape_and_chunks(lazy, tmp_path, ending):
    cases = [((), ()), ((0, 3), 2), ((9,), ((2, 0, 3, 4),)), ((6, 7), (6, 3)), ((5, 3, 4), 3)]
    for i, (shape, chunks) in enumerate(cases):
        x, path = np.asarray(random(shape)), tmp_path / f"{i}{ending}"
        mg.save(path, lazy.put(x, chunks))
        np.testing.assert_array_equal(by_its_own_library(path), x, strict=True)
        np.testing.assert_array_equal(mg.to_numpy(mg.load(path, chunks=chunks)), x, strict=True)


@pytest.mark.parametrize("ending", BINARY)
def test_the_workers_read_compute_and_write(cluster, tmp_path, monkeypatch, ending):
    monkeypatch.chdir(tmp_path)  # which the workers do not
    mg.save(f"a{ending}", a := random((40, 4, 4)))
    for reader, writer in (NpyFile, NpyTarget), (ZarrFile, ZarrTarget):  # so that the client cannot
        monkeypatch.delattr(reader, "read")
        monkeypatch.delattr(writer, "write")
    lazy = mg.load(f"a{ending}", chunks=(7, 4, 4))
    on_gpu = lazy.map_blocks(lambda x: np.array([[[is_cupy(x)]]]), chunks=(1, 1, 1), dtype=bool)
    assert on_gpu.compute().ravel().tolist() == [cluster.backend == "cuda"] * 6
    mg.save(f"a{ending}", mg.expm(lazy), overwrite=True)
    assert relative_error(by_its_own_library(tmp_path / f"a{ending}"), scipy.linalg.expm(a)) < 1e-13
    assert os.listdir() == [f"a{ending}"]
    assert eventually(lambda: not any("save" in str(key) for key in stored_keys(cluster)))
    with pytest.raises(mg.FormatError, match="changed since it was loaded"):
        mg.to_numpy(lazy)


@pytest.mark.parametrize("ending", BINARY)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(lazy, tmp_path, ending):
    path = tmp_path / f"x{ending}"
    mg.save(path, np.ones(2))
    with pytest.raises(FileExistsError, match="overwrite"):
        mg.save(path, np.zeros(2))
    d = lazy.put(np.r_[np.ones(20), 0, np.ones(3)][:, None], (2, 1))
    with pytest.raises(mg.SingularMatrixError):
        mg.save(path, mg.solve_tridiagonal(0, d, 0, d), overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert by_its_own_library(path).tolist() == [1, 1]


def limit_files(size):
    """Make this process's writes fail beyond `size` bytes. Return the limit that it had."""
    sys.dont_write_bytecode = size != resource.RLIM_INFINITY  # or an import leaves half a .pyc
    before, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    return before


def fails_by_name(path, x):
    with pytest.raises(OSError, match=f"File too large: '{path}'") as caught:
        mg.save(path, x)
    assert caught.value.errno == errno.EFBIG and not list(path.parent.iterdir())


@pytest.mark.parametrize("name", [*(f"x{ending}" for ending in formats.ALL), "factor.zarr"])
@pytest.mark.parametrize("n", [8, 100])
def test_a_write_that_finds_no_room_names_its_file(no_cluster, tmp_path, name, n):
    x = {"x.npz": scipy.sparse.csr_array, "factor.zarr": mg.LU}.get(name, np.array)(random((n, n)))
    before = limit_files(200)
    try:
        fails_by_name(tmp_path / name, x)
    finally:
        limit_files(before)


@pytest.mark.parametrize("ending", BINARY)
def test_a_worker_that_finds_no_room_names_the_file(cluster, tmp_path, ending):
    x = mg.asarray(np.ones((2, 2**18)), chunks=(1, -1))
    before = cluster.client.run(limit_files, 2**20)
    try:
        fails_by_name(tmp_path / f"x{ending}", x)
    finally:
        cluster.client.run(limit_files, min(before.values()))


def test_memory_does_not_grow_with_the_file(cluster, tmp_path):
    def peaks(chunks):
        np.save(tmp_path / "a.npy", np.zeros((chunks * 2**12, 8, 8)))
        a = mg.load(tmp_path / "a.npy", chunks=(2**12, 8, 8))
        cluster.client.run(tracemalloc.start)
        try:
            mg.save(tmp_path / f"{chunks}.zarr", mg.expm(a), overwrite=True)
            traced = cluster.client.run(tracemalloc.get_traced_memory)
            return [traced[worker][1] for worker in sorted(traced)]
        finally:
            cluster.client.run(tracemalloc.stop)

    mg.save(tmp_path / "warm.zarr", mg.expm(mg.asarray(np.zeros((8, 8, 8)))))
    # Python rebuilds its table of interned strings now and then, which takes several megabytes.
    # Growth shows in every run, so each worker is judged by the lower of two.
    large = np.minimum(peaks(30), peaks(30)).max()
    assert large < max(peaks(3)) + 2 * 2**21  # two chunks


def test_what_a_format_cannot_hold_is_refused(no_cluster, tmp_path):
    lying = da.ones(4, chunks=2).map_blocks(lambda x: x * 1j, dtype=float)
    for name, x, error, message in [
        ("x.xlsx", [1], ValueError, ".npy or .zarr"),
        ("x.npz", [1], ValueError, "must end in"),
        ("x.npy", scipy.sparse.eye_array(2), ValueError, ".npz or .mtx"),
        ("x.csv", np.ones((2, 2, 2)), ValueError, r"\(2, 2, 2\)"),
        ("x.csv", np.ones((0, 2)), ValueError, r"\(0, 2\)"),
        ("x.npy", np.array([{}]), TypeError, "numbers"),
        ("x.zarr", [2**70], ValueError, "beyond 64 bits"),
        ("x.npy", lying, ValueError, "declares a chunk of float64"),
        ("nowhere/x.zarr", [1], FileNotFoundError, "nowhere"),
    ]:
        with pytest.raises(error, match=message):
            mg.save(tmp_path / name, x)
    assert not list(tmp_path.iterdir())
    with pytest.raises(mg.FormatError, match="must end in"):
        mg.load(tmp_path / "a.xlsx")
