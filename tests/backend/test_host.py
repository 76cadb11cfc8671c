"""The pool of pinned memory, and the copies between the host and a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import multigpu as mg
from multigpu.backend.cuda import pinned
from multigpu.backend.select import cuda_backend, to_host
from tests.support import random

MIB = 2**20


@pytest.fixture
def pins():
    return set()


@pytest.fixture
def pool(pins):
    def pin(pages):
        pins.add(address := pages.ctypes.data)
        return lambda: pins.remove(address)

    return pinned.PinnedPool(pin)


def test_a_block_is_used_again_only_when_no_view_of_it_is_left(pool, pins):
    view = np.ndarray((8, 8), float, pool.take(MIB)).T[1:]
    other = pool.take(MIB)
    assert len(pins) == 2 and not np.shares_memory(view, other)
    del view
    assert pool.usage() == (MIB, MIB)
    again = pool.take(MIB - 100)
    assert len(pins) == 2 and pool.usage() == (2 * MIB, 0) and again.size == MIB - 100


def test_idle_blocks_make_way_for_other_sizes_and_go_in_time(pool, pins, monkeypatch):
    monkeypatch.setattr(pinned, "_SPARE_BYTES", MIB)
    for size in range(2, 9):
        pool.take(size * MIB)
    assert sum(pool.usage()) <= 9 * MIB
    pool.trim(60)
    assert pins
    pool.trim(0)
    assert not pins and pool.usage() == (0, 0)


def test_more_than_the_host_has_is_refused(pool):
    with pytest.raises(mg.OutOfMemoryError) as caught:
        pool.take(2**46)
    assert caught.value.needed == 2**46 > caught.value.free


@pytest.mark.gpu
@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[5:, 3:-7],
        lambda x: x.T[5:, 3:-7],
        lambda x: x[::-1, ::2],
        lambda x: x.reshape(10, 410, -1).transpose(1, 0, 2),
    ],
)
def test_large_copies_in_any_layout(cut, is_pinned):
    backend, x = cuda_backend(), random((4100, 2300))
    if is_pinned:
        values, x = x, backend.host.empty(x.shape, x.dtype, "C")
        x[...] = values
    assert np.array_equal(backend.asarray(cut(x)).get(), cut(x))
    assert np.array_equal(to_host(cut(backend.xp.asarray(x)), pinned=is_pinned), cut(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "x",
    [
        np.arange(7)[::-2],
        np.array(True),
        np.zeros((0, 3)),
        random((30, 20), "complex64").T,
        random((4, 5, 6)).astype(">f8")[:, 1:],
    ],
)
def test_small_copies_beside_a_large_one(x, monkeypatch):
    backend = cuda_backend()
    never_ends = SimpleNamespace(done=False), np.empty(64 * MIB, np.uint8)
    monkeypatch.setattr(backend.host, "_in_flight", [never_ends])
    expected, there = x.copy(), backend.asarray(given := x.copy("K"))
    given[...] = 0
    assert np.array_equal(there.get(), expected) and there.shape == x.shape
    assert np.array_equal(to_host(there), expected)
    assert np.array_equal(to_host(there.T), expected.T)
