import pickle
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import get_worker

import multigpu as mg
from multigpu.backend.cpu.backend import CpuBackend
from multigpu.backend.protocol import Memory
from tests.sparse.matrices import arrow, is_close, is_same, on_host, ours, poisson, scattered
from tests.support import eventually, random, start_empty, stored_keys
from tests.work import beyond_memory, lines_run


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "dia", "lil", "dok", "dense", "dask"])
def test_every_format_arrives_whole(lazy, form):
    m = scattered((12, 18), np.complex64)
    dense = {"dense": m.toarray(), "dask": da.from_array(m.toarray(), (5, 7))}
    a = mg.sparse.asarray(dense[form] if form in dense else m.asformat(form))
    assert (a.shape, a.dtype) == (m.shape, m.dtype)
    assert np.array_equal(a.to_scipy().toarray(), m.toarray())
    assert np.array_equal(mg.to_numpy(a.todense()), m.toarray())


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "dia", "dense"])
def test_cupys_formats_arrive_whole(no_cluster, form):
    import cupy
    import cupyx.scipy.sparse

    m = scipy.sparse.csr_matrix(scattered((12, 18)))
    if form == "dense":
        theirs = cupy.asarray(m.toarray())
    elif form == "dia":
        dia = m.todia()
        arrays = cupy.asarray(dia.data), cupy.asarray(dia.offsets)
        theirs = cupyx.scipy.sparse.dia_matrix(arrays, shape=m.shape)
    else:
        theirs = getattr(cupyx.scipy.sparse, f"{form}_matrix")(m.asformat(form))
    a = mg.sparse.asarray(theirs)
    assert is_same(a, m)
    assert isinstance((a @ np.ones(18)).compute(), cupy.ndarray)


def test_unsorted_duplicates_and_stored_zeros(lazy):
    arrays = np.array([1.0, 2, 3, 0, 5, -5]), np.array([2, 0, 2, 1, 0, 0]), np.array([0, 3, 3, 6])
    m = scipy.sparse.csr_matrix(tuple(x.copy() for x in arrays), shape=(3, 3))
    m.has_canonical_format = True  # stale, as after an edit in place
    a = mg.sparse.asarray(m)
    assert all(map(np.array_equal, (m.data, m.indices, m.indptr), arrays))
    m.data[:] = 9
    assert a.nnz == 4
    assert a.to_scipy().toarray().tolist() == [[2, 0, 4], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("blocksize", [(2, 2), (3, 2), (1, 4), (6, 1)])
@pytest.mark.parametrize("shape", [(24, 24), (18, 36)])
def test_blocks_of_any_shape(lazy, shape, blocksize):
    m, x = scattered(shape, density=0.05), random((shape[1], 3))
    a, expected = ours(lazy, m, blocksize), m.tobsr(blocksize)
    assert (a.blocksize, a.nnz) == (blocksize, expected.nnz)
    assert a.to_scipy().blocksize == blocksize
    assert is_same(a, expected)
    assert is_close(a @ x, m @ x)
    assert a.T.blocksize == blocksize[::-1]
    assert is_same(a.T, expected.T)


def test_integer_duplicates_do_not_wrap_round(no_cluster):
    m = scipy.sparse.coo_array((np.ones(300, np.uint8), (np.zeros(300, int),) * 2))
    assert mg.sparse.asarray(m).to_scipy()[0, 0] == 300
    assert (m.dtype, m.nnz) == (np.uint8, 300)


def test_changing_the_storage(lazy):
    m = scattered((12, 12))
    a = mg.sparse.asarray(m.tobsr((2, 3)))
    assert a.blocksize == (2, 3)
    assert mg.sparse.asarray(a, blocksize=1).blocksize is None
    assert is_same(mg.sparse.asarray(ours(lazy, m), blocksize=4), m.tobsr((4, 4)))


def test_rows_are_balanced_by_their_entries(team):
    lengths = np.r_[np.full(40, 200), np.ones(2000, int)]
    indptr = np.r_[0, lengths.cumsum()]
    indices = np.concatenate([np.arange(n) for n in lengths])
    m = scipy.sparse.csr_array((np.ones(len(indices)), indices, indptr), shape=(2040, 300))
    pieces = [dask.delayed(m[i : i + 510]) for i in range(0, 2040, 510)]
    for a in (mg.sparse.asarray(m), mg.sparse.from_row_blocks(pieces), mg.sparse.asarray(m.T).T):
        edges = np.r_[0, np.cumsum(a.chunks[0])]
        weights = np.diff(indptr[edges] + edges)
        assert len(weights) == len(team.devices)
        assert weights.max() < 1.15 * weights.mean()
        assert is_same(a, m)


def test_built_on_the_workers_from_blocks_of_any_kind(cluster):
    m = scattered((30, 11), np.float32)
    blocks = [
        dask.delayed(scipy.sparse.coo_array)(m[:3].toarray()),
        cluster.client.submit(np.zeros, (0, 11), np.float32),
        cluster.client.submit(lambda: m[3:28].astype(np.complex64).tocsc()),
        m[28:].toarray(),
    ]
    assert is_same(mg.sparse.from_row_blocks(blocks), m.astype(np.complex64))
    assert blocks[2].result().shape == (25, 11)
    with pytest.raises(ValueError, match=r"blocks 0 and 1 .* \(3, 11\), \(2, 2\)"):
        mg.sparse.from_row_blocks([blocks[0], np.eye(2)])


def test_columns_beyond_32_bits(lazy):
    width, columns = 2**40, np.array([5, 2**31, 2**32 + 5, 2**40 - 1])
    m = scipy.sparse.csr_array(([1.0, 2, 3, 4], columns, [0, 1, 2, 3, 4]), shape=(4, width))
    a = mg.sparse.asarray(m)
    for result, values in (
        (a, [1, 2, 3, 4]),
        (a + a, [2, 4, 6, 8]),
        (mg.sparse.asarray(3 * np.eye(4)) @ a, [3, 6, 9, 12]),
    ):
        assert result.to_scipy().indices.tolist() == columns.tolist()
        assert result.to_scipy().data.tolist() == values
    with pytest.raises(ValueError, match="spread it over more workers"):
        a.T  # noqa: B018


def test_a_product_with_more_than_2_to_the_31_columns(no_cluster):
    m = scipy.sparse.csr_array(([1.0, 2], [0, 2**33], [0, 1, 2]), shape=(2, 2**33 + 1))
    assert mg.to_numpy(mg.sparse.asarray(m) @ np.broadcast_to(3.0, m.shape[1:])).tolist() == [3, 6]


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (4, 4)])
def test_matrices_without_entries(lazy, shape):
    a = ours(lazy, scipy.sparse.csr_array(shape))
    assert a.nnz == (a + a).nnz == (a.T @ a).nnz == 0
    assert is_close(a @ np.ones(shape[1]), np.zeros(shape[0]))
    assert is_close(a.diagonal(), np.zeros(min(shape)))
    assert on_host(a.T).shape == shape[::-1]


def test_memory_is_linear_in_the_entries(no_cluster):
    def peak_per_entry(side):
        m = poisson(side)
        tracemalloc.start()
        a = mg.sparse.asarray(m)
        mg.sparse.ic0(a.T + a), mg.sparse.TriangularSolver(a)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert 12 < a.nbytes / a.nnz < 13
        return peak / a.nnz

    # The lower of two runs leaves out Python's rare rebuilding of its table of interned strings.
    _, small, *large = map(peak_per_entry, (20, 60, 190, 190))
    assert min(large) < 1.05 * small


@pytest.mark.parametrize("how", ["array", "blocks"])
def test_lazy_dense_blocks_are_never_all_held(no_cluster, how):
    n = 2000
    rows = da.arange(n, chunks=n if how == "array" else 50)
    x = (rows[:, None] == da.arange(n, chunks=50 if how == "array" else n)) * 2.0
    with dask.config.set(scheduler="sync"):
        tracemalloc.start()
        a = (
            mg.sparse.asarray(x)
            if how == "array"
            else mg.sparse.from_row_blocks(x.to_delayed()[:, 0])
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert is_same(a, 2 * scipy.sparse.eye_array(n))
    assert peak < x.nbytes / 4


def test_dasks_work_is_linear_in_the_row_blocks(no_cluster):
    def lines_for_each(count):
        blocks = [dask.delayed(np.ones)((1, 2)) for _ in range(count)]
        with dask.config.set(scheduler="sync"):
            return lines_run(lambda: mg.sparse.from_row_blocks(blocks), dask) / count

    assert lines_for_each(300) < 1.1 * lines_for_each(30)


def test_lazy_blocks_of_any_kind_keep_their_annotations(team):
    last = team.devices[-1]["address"]
    with dask.annotate(workers=[last]):
        pinned = [dask.delayed(lambda: [[get_worker().address == last]])() for _ in range(4)]
    others = [da.ones((2, 1), chunks=1), dask.delayed(abs)(team.client.submit(np.ones, (1, 1)))]
    for blocks, height in ((pinned + others, 7), (others, 3)):
        assert is_same(mg.sparse.from_row_blocks(blocks), np.ones((height, 1)))


def test_what_memory_cannot_hold_is_refused_before_it_is_made(no_cluster, monkeypatch):
    monkeypatch.setattr(CpuBackend, "memory", lambda self: Memory(2**27, 2**28))
    a, lazy = mg.sparse.asarray(arrow(7000)), beyond_memory((7000, 7000 * 10**3))
    wide = scipy.sparse.csr_array(lazy.shape)
    for call in (
        lambda: a @ a,
        lambda: mg.sparse.asarray(([1], ([0], [0])), shape=(10**8, 1)),
        lambda: mg.sparse.gather(wide, lazy),
        lambda: mg.sparse.vdot(wide, lazy),
        lambda: mg.sparse.jacobi(a).solve(lazy),
    ):
        with pytest.raises(mg.OutOfMemoryError):
            call()


def test_a_product_beyond_the_limit_of_entries_is_refused_before_it_is_made(lazy):
    a = mg.sparse.asarray(arrow(200_000))
    with pytest.raises(ValueError, match="spread it over more workers"):
        a @ a


def test_a_product_moves_only_the_halo(team):
    a = mg.sparse.asarray(poisson(200))
    x = a @ np.ones(a.shape[0])

    def received():
        return sum(sum(worker["received"].values()) for worker in team.snapshot()["workers"])

    before = received()
    a @ x
    assert received() - before == 2 * (len(team.devices) - 1) * 200 * 8


def test_dropping_an_array_frees_its_blocks(cluster):
    start_empty(cluster)
    a = mg.sparse.asarray(poisson(8))
    assert "entries 288" in repr(a)
    mg.sparse.solve(a.T, np.ones(64), preconditioner=mg.sparse.ilu0(a))
    del a
    assert eventually(lambda: not stored_keys(cluster))


def damaged(**changes):
    m = scipy.sparse.csr_array(np.ones((2, 2)))
    for name, values in changes.items():
        getattr(m, name)[:] = values
    return m


@pytest.mark.parametrize(
    ("m", "options", "error", "message"),
    [
        (np.ones((2, 2, 2)), {}, ValueError, r"shape \(2, 2, 2\)"),
        ([["a"]], {}, TypeError, "numbers"),
        (np.ones((2, 2), np.float16), {}, TypeError, "float16"),
        (np.ones((4, 6)), {"blocksize": 4}, ValueError, r"\(4, 4\) do not divide .* \(4, 6\)"),
        (np.ones((4, 6)), {"blocksize": (2, 0)}, ValueError, "positive"),
        (damaged(indices=[0, 1, 0, 2]), {}, ValueError, "outside its shape"),
        (damaged(indices=[0, 1, -1, 1]), {}, ValueError, "outside its shape"),
        (damaged(indptr=[0, 5, 4]), {}, ValueError, "indptr"),
    ],
)
def test_bad_input_is_refused(no_cluster, m, options, error, message):
    with pytest.raises(error, match=message):
        mg.sparse.asarray(m, **options)


def test_what_it_cannot_do_says_what_to_do(no_cluster):
    a = mg.sparse.asarray(np.eye(2) * 1j)
    for use, error, message in (
        (lambda: a * a, TypeError, "use @"),
        (lambda: np.dot(np.ones(2), a), TypeError, "no implementation"),
        (lambda: scipy.sparse.coo_array([1, 2]) @ a, ValueError, "must be a row"),
        (lambda: a / 0, ZeroDivisionError, "zero"),
        (lambda: a.astype(float), TypeError, "cannot become"),
        (lambda: pickle.dumps(a), TypeError, "to_scipy"),
        (lambda: mg.solve(a, np.ones(2)), TypeError, "toarray"),
        (lambda: mg.sparse.ilu0(np.eye(2)), TypeError, "mg.sparse.asarray"),
        (lambda: mg.sparse.from_row_blocks([]), ValueError, "empty"),
        (lambda: a @ np.ones(3), ValueError, r"\(2, 2\) and \(3,\)"),
        (lambda: np.ones((2, 3)) @ a, ValueError, r"\(2, 3\) and \(2, 2\)"),
        (lambda: a + scipy.sparse.eye_array(3), ValueError, r"\(2, 2\) and \(3, 3\)"),
    ):
        with pytest.raises(error, match=message):
            use()
