import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.sparse.matrix import algebra
from tests.sparse.matrices import given, is_close, is_same, on_host, ours, poisson, read, scattered
from tests.support import random


def test_products_with_dense_operands_on_either_side(lazy, dtype):
    m = scattered((23, 31), dtype)
    a, dense = ours(lazy, m), m.toarray()
    for shape in ((31,), (31, 4), (2, 3, 31, 2)):
        x = random(shape, dtype)
        assert is_close(a @ lazy.put(x, 9), dense @ x)
    for shape in ((23,), (2, 5, 23)):
        x = random(shape, dtype)
        assert is_close(x @ a, x @ dense)


def test_dtypes_promote_and_strides_do_not_matter(lazy):
    m, x = scattered((9, 9), np.float32), random((3, 18), np.complex128).T[::-2]
    a = ours(lazy, m)
    assert is_close(a @ x, m @ x)
    assert is_close(lazy.put(x.T) @ a, x.T @ m)
    assert is_close(a @ np.arange(9), m @ np.arange(9.0))
    assert (a @ x[:, :0]).shape == (9, 0)
    assert [(s * a).dtype.char for s in (2, 2.0, 2j, np.float64(2))] == list("ffFd")


def test_sums_products_and_transposes(lazy, dtype):
    m, other, right = (scattered(s, dtype, i) for i, s in enumerate([(23, 31), (23, 31), (31, 17)]))
    other = other[::-1]
    a = ours(lazy, m)
    assert is_same(a + ours(lazy, other), m + other)
    assert is_same(a @ ours(lazy, right), m @ right)
    assert is_same(a.H, m.conj().T)
    assert is_same(a.T, m.T)


def test_scalars_and_other_kinds_of_operand(lazy):
    m, other = (scattered((14, 14), np.complex128, seed) for seed in range(2))
    a, dense = ours(lazy, m), random((14, 14))
    assert is_same(-(2 * a).conj() / 4, -m.conj() / 2)
    assert is_same(other - a, other - m)
    assert is_same(other @ a, other @ m)
    assert (a - m).nnz == 0
    assert is_same(sum([a, a]), 2 * m)
    assert is_close(dense + a, dense + m.toarray())
    assert is_close(a - lazy.put(dense), m.toarray() - dense)


def test_blocks_survive_where_they_fit(lazy):
    m = scattered((24, 24), density=0.04)
    a, b = ours(lazy, m, (2, 3)), ours(lazy, m, (3, 4))
    results = (a + a, 2 * m), (a + b, 2 * m), (a @ b, m @ m), (b @ a, m @ m)
    assert [ours.blocksize for ours, _ in results] == [(2, 3), None, (2, 4), None]
    assert all(is_close(on_host(x).toarray(), y.toarray()) for x, y in results)


def test_a_large_product_goes_in_slabs(here, monkeypatch):
    monkeypatch.setattr(algebra, "_PRODUCTS_AT_ONCE", 50)
    m = scattered((40, 40))
    assert is_same(ours(here, m) @ ours(here, m), m @ m)


@pytest.mark.parametrize("shape", [(20, 20), (30, 7), (7, 30)])
def test_the_diagonal(lazy, shape):
    m = scattered(shape, density=0.6)
    assert is_close(ours(lazy, m).diagonal(), m.diagonal())


@pytest.mark.parametrize("name", ["ash219", "west0479", "mhd1280b", "well1850"])
def test_public_matrices(lazy, public_matrix, name):
    m = read(public_matrix(name))
    a, x = ours(lazy, m), random(m.shape[1])
    assert is_close(a @ x, m @ x)
    assert is_same(a.H, m.conj().T)
    assert is_close(on_host(a.H @ a).toarray(), (m.conj().T @ m).toarray())


def test_sddmm(place, dtype):
    m, x, y = scattered((18, 28)), random((18, 5), dtype), random((5, 28), dtype, 1)
    m.data[0] = 0  # still an entry
    sampled = mg.sparse.sddmm(given(place, m), place.put(x, 7), y)
    expected = scipy.sparse.csr_array(((x @ y)[m.tocoo().coords], m.indices, m.indptr), m.shape)
    assert is_same(sampled, expected)
    assert isinstance(sampled, mg.sparse.SparseArray) == (place.name not in ("numpy", "cupy"))


def test_sddmm_fills_whole_blocks(lazy):
    m, x, y = scattered((12, 12), density=0.03), random((12, 2)), random((2, 12))
    filled = m.tobsr((2, 3))
    filled.data[:] = 1
    sampled = mg.sparse.sddmm(ours(lazy, m, (2, 3)), x, y)
    assert is_close(sampled.todense(), x @ y * filled.toarray())


def test_sparse_vectors(lazy):
    v, w, y = np.zeros(40, complex), np.zeros(40), random(40, complex)
    v[[1, 7, 22, 39]], w[[7, 8, 39]] = [1j, 2, 3 - 1j, 4], [5, 6, 7]
    a, b = mg.sparse.asarray(scipy.sparse.coo_array(v)), mg.sparse.asarray(lazy.put(w))
    assert a.shape == b.shape == (40, 1)
    assert mg.sparse.vdot(a, lazy.put(y, 16)) == pytest.approx(np.vdot(v, y), rel=1e-14)
    assert mg.sparse.vdot(a, b) == (a.H @ b).to_scipy()[0, 0] == 38
    assert is_close(2 * a + y, 2 * v + y)
    assert is_same(mg.sparse.gather(a, y), (y * (v != 0))[:, None])
    assert is_close(mg.sparse.scatter(a, y), np.where(v != 0, v, y))


def test_pruning_by_threshold(place):
    m = scipy.sparse.csr_array(([0, 0.5, -0.5j, 0.6, np.nan], [0, 1, 0, 1, 1], [0, 2, 4, 5]))
    a = given(place, m)
    assert on_host(mg.sparse.prune(a, threshold=0)).nnz == 4
    kept = on_host(mg.sparse.prune(a, threshold=0.5))
    assert kept.indptr.tolist() == [0, 0, 1, 2]
    assert np.array_equal(kept.data, [0.6, np.nan], equal_nan=True)


@pytest.mark.parametrize("fraction", [0, 0.3, 0.75, 1])
def test_pruning_by_fraction_drops_the_smallest_of_the_whole_matrix(place, fraction):
    m = poisson(6).astype(np.float32)
    m.data[::7] *= np.linspace(0.5, 1.5, len(m.data[::7]))
    expected = m.copy()
    expected.data[np.argsort(abs(m.data), kind="stable")[: round(fraction * m.nnz)]] = 0
    expected.eliminate_zeros()
    assert is_same(mg.sparse.prune(given(place, m), fraction=fraction), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"threshold": 1, "fraction": 0.5},
        {"fraction": 50},
        {"threshold": -1},
        {"fraction": np.nan},
    ],
)
def test_pruning_needs_one_sound_limit(options):
    with pytest.raises(ValueError, match=r"threshold|fraction"):
        mg.sparse.prune(poisson(2), **options)


def test_colours_are_the_greedy_ones_of_the_symmetric_pattern(place):
    m = scattered((300, 300), density=0.01).tolil()
    m[200:240, 200:240] = np.triu(np.ones((40, 40)))  # more colours than a word has bits
    m[0, 1], m[1, 0] = 1, -1
    linked, expected = (m.toarray() != 0) | (m.toarray() != 0).T, []
    for i in range(300):
        expected.append(min(set(range(300)) - set(np.array(expected)[linked[i, :i]])))
    assert mg.sparse.color(given(place, m.tocsr())).tolist() == expected
    assert mg.sparse.color(given(place, poisson(9))).tolist() == [i % 2 for i in range(81)]
