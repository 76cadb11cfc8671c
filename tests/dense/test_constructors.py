import dask.array as da
import numpy as np
import pytest
from distributed import futures_of

import multigpu as mg
from multigpu.dense import constructors
from multigpu.runtime.cluster.workers import Workers
from tests.support import backward_error, eps, is_near, random

SCALES = np.array([1.0, 2.0, 0.5])


def gaussian(x, y):
    return np.exp(-(((x[:, None] - y) / SCALES) ** 2).sum(axis=-1))


@pytest.mark.parametrize(("n", "dtype"), [(0, float), (1, bool), (7, "i2"), (600, "c8")])
def test_eye(lazy, n, dtype):
    found = mg.to_numpy(mg.eye(n, dtype))
    assert found.dtype == dtype and np.array_equal(found, np.eye(n))


@pytest.mark.parametrize(("m", "n"), [(300, 300), (280, 5), (5, 280), (0, 3), (1, 1)])
def test_pairwise(lazy, m, n):
    x, y, added = random((m, 3)), 2 * random((n, 3)), np.arange(min(m, n))
    expected = gaussian(x, y)
    expected[added, added] += added
    assert is_near(mg.pairwise(gaussian, lazy.put(x), y, diagonal=added), expected, float)


def test_it_is_made_where_asarray_would_put_it(team):
    x = random((1100, 3))
    made, sent = mg.pairwise(gaussian, x), mg.asarray(np.zeros((1100, 1100)))

    def holders(a):
        who_has = team.client.who_has(futures_of(a))
        return [who_has[a.name, 0, j] for j in range(a.numblocks[1])]

    assert made.chunks == sent.chunks and holders(made) == holders(sent)


def test_the_kernel_sees_small_tiles(no_cluster, monkeypatch):
    monkeypatch.setitem(constructors._TILE_ENTRIES, "cpu", 300)
    x, sizes = random((47, 3)), []
    found = mg.pairwise(lambda x, y: sizes.append(x.size * len(y)) or gaussian(x, y), x)
    assert is_near(found, gaussian(x, x), float) and max(sizes) <= 300


@pytest.mark.parametrize(
    ("points", "diagonal", "dtype"), [("f4", 0.5, "f4"), ("f4", 1j, "c8"), ("i8", 0.5, "f8")]
)
def test_the_dtype_is_the_kernel_s_with_room_for_the_diagonal(no_cluster, points, diagonal, dtype):
    x = np.arange(3, dtype=points)
    found = mg.to_numpy(mg.pairwise(np.multiply.outer, x, diagonal=diagonal))
    assert found.dtype == dtype and np.array_equal(found, np.outer(x, x) + diagonal * np.eye(3))


def test_beyond_the_devices_it_is_lazy_and_keeps_its_own_points(cluster, monkeypatch):
    monkeypatch.setattr(Workers, "capacity", lambda self, on: 8 * 300 * 300 // len(on))
    x, b = random((300, 3)), random(300)
    a, expected = mg.pairwise(gaussian, x, diagonal=1), gaussian(x, x) + np.eye(300)
    x[...] = 0
    assert not futures_of(a)
    with mg.Cholesky(a + mg.eye(300)) as factor:
        assert backward_error(expected + np.eye(300), factor.solve(b), b) < 300 * eps(float)
    assert is_near(mg.matmul(a, b), expected @ b, float)


def test_a_lazy_matrix_keeps_the_kernel_as_it_was(cluster, monkeypatch):
    monkeypatch.setattr(Workers, "capacity", lambda self, on: 100)
    scale = 1
    a = mg.pairwise(lambda x, y: scale * x[:, None] * y, np.ones(9))
    scale = 2
    assert not futures_of(a) and (mg.to_numpy(a) == 1).all()


def test_the_kernel_s_error_arrives_as_itself(lazy):
    with pytest.raises(ZeroDivisionError):
        mg.pairwise(lambda x, y: 1 / 0, lazy.put(np.ones(4)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mg.eye(-1), ValueError, "n must be"),
        (lambda: mg.eye(2.0), ValueError, "n must be"),
        (lambda: mg.eye(2, str), TypeError, "dtype must be"),
        (lambda: mg.eye(10**7), mg.OutOfMemoryError, "free"),
        (lambda: mg.pairwise(np.ones(3), np.ones(3)), TypeError, "kernel must be"),
        (lambda: mg.pairwise(gaussian, 1.0), ValueError, "x must have a row"),
        (lambda: mg.pairwise(lambda x, y: x, np.ones((5, 1))), ValueError, r"shape \(3, 2\)"),
        (lambda: mg.pairwise(np.outer, da.ones(3), diagonal=[1, 2]), ValueError, "diagonal must"),
    ],
)
def test_bad_arguments_are_refused(no_cluster, call, error, message):
    with pytest.raises(error, match=message):
        call()
