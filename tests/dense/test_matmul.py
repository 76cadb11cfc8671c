from types import SimpleNamespace

import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.select import CPU
from multigpu.dense.matrix import paging
from tests.conftest import on_threads
from tests.support import is_near, random, wide


@pytest.mark.parametrize("block", [None, 16])
def test_ragged_chunks(place, dtype, block):
    a, b = random((37, 53), dtype), random((53, 41), dtype, seed=1)
    c = mg.matmul(place.put(a, (20, 30)), place.put(b, (25, 41)), block=block)
    assert c.dtype == dtype
    assert is_near(c, wide(a) @ wide(b), dtype)


@pytest.mark.parametrize(
    ("of_a", "of_b", "chunks_a", "chunks_b"),
    [
        ((400, 6), (6, 5), (90, 6), -1),
        ((5, 6), (6, 400), -1, (6, 90)),
        ((6, 400), (400, 5), (6, 90), (70, 5)),
        ((6, 400), (400, 7), (2, 400), (70, 3)),
        ((80, 80), (80,), (80, 16), 30),
        ((80,), (80, 80), -1, (80, 16)),
        ((9,), (9,), 4, 5),
        ((4, 1, 3, 5), (2, 5, 2), 2, 1),
        ((5,), (3, 5, 2), 2, 2),
        ((3, 2, 5), (5,), 2, 2),
        ((1, 1), (1, 1), -1, -1),
        ((3, 0), (0, 2), -1, -1),
        ((0, 3), (3, 2), -1, -1),
        ((0, 2, 3), (3, 2), -1, -1),
    ],
)
def test_shapes_follow_numpy(place, of_a, of_b, chunks_a, chunks_b):
    a, b = random(of_a, complex), random(of_b, seed=1)
    c = mg.matmul(place.put(a, chunks_a), place.put(b, chunks_b))
    assert c.shape == (a @ b).shape
    assert np.allclose(mg.to_numpy(c), a @ b, rtol=0, atol=1e-12)


def test_any_strides_and_integers(here):
    a, b = np.arange(600).reshape(20, 30), random((45, 12))
    x, y = here.put(a), here.put(b)
    assert is_near(mg.matmul(x[::-2, ::2], y[::3]), a[::-2, ::2] @ b[::3], float)
    assert is_near(mg.matmul(y.T[:, :30], x.T), b.T[:, :30] @ a.T, float)
    repeated = here.xp.broadcast_to(y[:1], (30, 12))
    assert is_near(mg.matmul(x, repeated), a @ np.tile(b[:1], (30, 1)), float)


def test_a_tall_product_stays_in_its_rows(lazy):
    a = lazy.put(random((400, 6)), (90, 6))
    assert mg.matmul(a, np.eye(6)).chunks == a.chunks


def test_nan_is_located_even_beside_zeros(place):
    a, b = np.zeros((20, 30)), np.ones((30, 10))
    b[25, 7] = np.inf
    with pytest.raises(ValueError, match="b holds inf at row 25, column 7"):
        mg.matmul(place.put(a, 8), place.put(b, 8), block=4)
    with pytest.raises(ValueError, match=r"b holds NaN or infinity in matrix \(1,\), at row 25"):
        mg.matmul(place.put(a), place.put(np.stack([a.T[:, :10], b])))


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3)])
def test_overflow_is_an_error(place, shape):
    a = place.put(np.full(shape, 1e200))
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.matmul(a, a)


@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((), (2,)), ((2, 3, 3), (3, 3, 3))])
def test_wrong_shapes_are_both_named(shapes):
    with pytest.raises(ValueError, match="their shapes are") as caught:
        mg.matmul(*map(np.ones, shapes))
    assert f"{shapes[0]} and {shapes[1]}" in str(caught.value)


def test_a_host_operand_is_uploaded_before_the_streams_read_it(monkeypatch):
    fetch, late = paging.Pager.fetch, []

    def watched(self, slab, dtype, *, write):
        late.append(slab.device is None)
        return fetch(self, slab, dtype, write=write)

    monkeypatch.setattr(paging.Pager, "fetch", watched)
    # Like a GPU's, this backend does not take a NumPy array for one of its own.
    monkeypatch.setattr(CPU, "xp", SimpleNamespace(**{**vars(np), "ndarray": np.recarray}))
    a, b = random((400, 8)), random((8, 8), seed=1)
    with on_threads((1, 1)):
        assert is_near(mg.matmul(mg.asarray(a, chunks=(100, 8)), b), a @ b, float)
    assert late and not any(late)


def test_one_worker_multiplies_one_chunk_in_steps():
    a = random((64, 64))
    with on_threads((1, 1)), mg.trace() as t:
        assert is_near(mg.matmul(*[mg.asarray(a, chunks=-1)] * 2, block=16), a @ a, float)
    assert set(t.to_frame().query("task == 'update'").step) == {0, 1, 2, 3}
