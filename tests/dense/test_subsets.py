"""Part of a spectrum, and problems with a second matrix."""

import logging

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from multigpu.dense.spectral import extreme
from multigpu.dense.subspace import tiles
from multigpu.dense.subspace.operators import Tuning
from tests.conftest import on_threads
from tests.support import (
    SPECTRA,
    adjoint,
    definite,
    eps,
    hermitian,
    lower_only,
    spectra,
    wide,
    with_eigenvalues,
)

N = 150


@pytest.fixture(autouse=True)
def narrow_blocks(monkeypatch):
    """A GPU's blocks would be too wide for matrices of this order to be iterated on."""
    monkeypatch.setitem(tiles.TUNING, "cuda", Tuning(8, 4.0))


@pytest.fixture
def method(caplog):
    caplog.set_level(logging.INFO, "multigpu")
    return lambda: [x for x in caplog.messages if "eigenvalues" in x][-1].split(" by ")[1]


def check(a, b, w, v, which):
    """The pairs are those that a slice of the ascending spectrum selects."""
    dtype, n = a.dtype, a.shape[-1]
    assert (w.dtype, v.dtype) == (a.real.dtype, dtype)
    a, b, w, v = wide(a), np.eye(n) if b is None else wide(b), wide(w), wide(v)
    exact = scipy.linalg.eigvalsh(a, b)
    assert w.shape == exact[which].shape and v.shape == (n, len(w))
    limit = 400 * eps(dtype) * np.linalg.cond(b)
    assert abs(w - exact[which]).max(initial=0) <= limit * abs(exact).max()
    assert abs(adjoint(v) @ b @ v - np.eye(len(w))).max(initial=0) <= limit
    assert (
        abs(a @ v - b @ v * w) <= limit * np.linalg.norm(a, 2) * abs(v).max(initial=0) * 4
    ).all()


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_either_end_of_any_spectrum(here, dtype, spectrum, method):
    a = with_eigenvalues(spectra(N, dtype)[spectrum], dtype)
    first, last = [(0, 4), (N - 6, N - 2)][(SPECTRA.index(spectrum) + dtype.num) % 2]
    pairs = mg.eigh(here.put(lower_only(a)), subset_by_index=(first, last), block=64)
    check(a, None, *pairs, slice(first, last + 1))
    assert method() == "iteration"


def test_on_a_grid(grid):
    n = 100 if grid != (2, 2) else 400  # Workers keep a GPU's own block.
    a, b = hermitian((n, n), complex), definite(n, complex)
    given = mg.asarray(lower_only(a), chunks=n // 3), mg.asarray(lower_only(b), chunks=n // 2)
    check(a, b, *mg.eigh(*given, subset_by_index=(1, 2), block=n // 4), slice(1, 3))


def stiffness(n):
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


HARD = {
    "a beam": stiffness(N) @ stiffness(N),
    "a negative beam": 3 * np.eye(N) - stiffness(N) @ stiffness(N),
    "a kernel": np.exp(-(np.subtract.outer(*[np.linspace(0, 3, N)] * 2) ** 2)) + 1e-6 * np.eye(N),
    "a wide cluster": with_eigenvalues(
        np.r_[1 + 1e-8 * np.arange(40), np.linspace(2, 9, 110)], float
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_close_eigenvalues_get_a_shifted_factor(place, name, method, monkeypatch):
    monkeypatch.setattr(extreme, "_LEAST_PRODUCTS", 30)
    first = N - 3 if "negative" in name else 0
    pairs = mg.eigh(place.put(HARD[name]), subset_by_index=(first, first + 2), block=64)
    check(HARD[name], None, *pairs, slice(first, first + 3))
    assert method() == "iteration"


def test_an_iteration_that_falls_short_leaves_it_to_the_whole(here, method, monkeypatch):
    monkeypatch.setattr(extreme, "_STEPS_WITH_FACTORS", 1)
    monkeypatch.setattr(extreme, "_LEAST_PRODUCTS", 1)
    a = HARD["a beam"]
    check(a, None, *mg.eigh(here.put(a), subset_by_index=(0, 2), block=64), slice(3))
    assert method() == "bisection"


@pytest.mark.parametrize(
    ("ends", "which", "iterates"),
    [
        ((-np.inf, 3.5), slice(3), True),
        ((2.5, 4.5), slice(2, 4), True),
        ((N - 2.5, 1e300), slice(N - 3, N), True),
        ((-9, 0), slice(0), True),
        ((60.5, 70.5), slice(60, 70), False),
        ((-np.inf, np.inf), slice(N), False),
    ],
)
def test_by_value(here, ends, which, iterates, method):
    a = with_eigenvalues(np.arange(1.0, N + 1), float)
    for block in (None, 64):
        check(a, None, *mg.eigh(here.put(a), subset_by_value=ends, block=block), which)
    assert (method() == "iteration") == iterates


def test_an_iteration_keeps_the_upper_end_too(here, method):
    a = np.diag(np.r_[0, 0, 1, 1, np.linspace(5, 9, N - 4)])
    w = mg.eigvalsh(here.put(a), subset_by_value=(0, 1), block=64)
    assert (mg.to_numpy(w).tolist(), method()) == ([1, 1], "iteration")


def test_by_value_keeps_the_upper_end_and_every_copy(place):
    a = np.diag([3.0, 1, 2, 2, 4, 1, 2])
    assert mg.to_numpy(mg.eigvalsh(place.put(a), subset_by_value=(1, 2))).tolist() == [2, 2, 2]
    w, v = mg.eigh(place.put(a), place.put(2 * np.eye(7)), subset_by_value=np.array([1.2, 9]))
    check(a, 2 * np.eye(7), w, v, slice(5, 7))
    assert [x.shape for x in mg.eigh(place.put(a), subset_by_value=[7, 8])] == [(0,), (7, 0)]


@pytest.mark.parametrize("block", [None, 8])
def test_all_pairs_with_a_second_matrix(here, dtype, block):
    a, b = hermitian((30, 30), dtype), definite(30, dtype)
    given = here.put(lower_only(a)), here.put(lower_only(b))
    w, v = mg.eigh(*given, block=block)
    check(a, b, w, v, slice(None))
    values = mg.eigvalsh(given[0], b=given[1], subset_by_index=[10, 12], block=block)
    assert np.allclose(wide(values), wide(w)[10:13], rtol=0, atol=1000 * eps(dtype))


@pytest.mark.parametrize(("of_a", "of_b"), [(1e200, 1e-100), (1e-150, 1e150), (1e300, 1e301)])
@pytest.mark.parametrize("shape", [(N, N), (2, 6, 6)])
def test_scales_cancel(here, of_a, of_b, shape):
    a, b = hermitian(shape, float), definite(shape[-1])
    w, v = mg.eigh(here.put(a * of_a), here.put(b * of_b), subset_by_index=(0, 1), block=64)
    w, v, a = (x.reshape(-1, *x.shape[len(shape) - 2 :])[0] for x in (wide(w), wide(v), a))
    check(a, b, w * (of_b / of_a), v * of_b**0.5, slice(2))


def test_stacks_broadcast_and_are_cut(place, dtype):
    a, b = hermitian((2, 3, 7, 7), dtype), np.stack([definite(7, dtype, i) for i in range(3)])
    for second in (b, None):
        given = None if second is None else place.put(lower_only(b))
        w, v = mg.to_numpy(mg.eigh(place.put(lower_only(a)), given, subset_by_index=(2, 4)))
        for at in np.ndindex(2, 3):
            check(a[at], None if second is None else b[at[1]], w[at], v[at], slice(2, 5))


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (0, 3, 3), (2, 0, 0)])
def test_the_smallest_shapes(here, shape):
    w, v = mg.eigh(here.put(np.full(shape, 2.0)), here.put(np.full(shape, 4.0)))
    assert (w.shape, v.shape) == (shape[:-1], shape)
    assert (wide(w) == 0.5).all() and (abs(wide(v)) == 0.5).all()


@pytest.mark.parametrize("options", [{}, {"subset_by_index": (0, 1), "block": 32}])
def test_a_bad_second_matrix_is_located(place, options):
    b = np.eye(100)
    b[70, 70] = -1
    with pytest.raises(mg.NotPositiveDefiniteError, match=r"second matrix.*row 70") as caught:
        mg.eigh(place.put(np.eye(100)), place.put(b), **options)
    assert caught.value.index == 70
    b[80, 3] = np.nan
    with pytest.raises(ValueError, match="b holds nan at row 80, column 3"):
        mg.eigvalsh(place.put(np.eye(100)), place.put(b), **options)


def test_a_bad_second_matrix_is_located_in_its_stack(place):
    b = np.tile(np.eye(4), (5, 1, 1))
    b[3, 2, 2] = 0
    with pytest.raises(mg.NotPositiveDefiniteError) as caught:
        mg.eigvalsh(place.put(np.eye(4)), place.put(b))
    assert (caught.value.index, caught.value.batch_index) == (2, (3,))


@pytest.mark.parametrize("function", [mg.eigh, mg.eigvalsh])
@pytest.mark.parametrize("stacked", [False, True])
def test_pairs_that_a_nearly_singular_b_has_spoiled_are_refused(here, function, stacked):
    a, b = hermitian((90, 90), float), np.diag(np.r_[np.ones(45), 1e-14, np.ones(44)])
    b = b[None] if stacked else b
    with pytest.raises(mg.ConvergenceError, match="b is too close to singular"):
        function(here.put(a), here.put(b))


def test_an_eigenvalue_out_of_range_is_refused(here):
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.eigh(here.put(1e300 * np.eye(3)), here.put(1e-300 * np.eye(3)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(({"subset_by_index": x}, "subset_by_index") for x in [(2, 1), (-1, 2), (0, 5), (0, 1.0)]),
        *(({"subset_by_index": x}, "subset_by_index") for x in [3, (1,), (0, True), "01"]),
        *(({"subset_by_value": x}, "subset_by_value") for x in [(1, 1), (0, np.nan), (0, 1j), 2]),
        ({"subset_by_index": (0, 1), "subset_by_value": (0, 1)}, "not both"),
        ({"b": np.eye(4)}, "order of a"),
        ({"b": np.ones(5)}, "order of a"),
        ({"b": np.ones((2, 5, 5)), "subset_by_value": (0, 1)}, "stack"),
    ],
)
def test_bad_arguments_are_refused_before_the_entries_are_read(options, words):
    with pytest.raises(ValueError, match=words):
        mg.eigh(np.full((5, 5), np.nan), **options)


def test_the_cost_falls_with_the_number_asked_for(no_cluster):
    a, flops = with_eigenvalues(1 / np.arange(1.0, 301), float), []
    for count in (2, 20, 300):
        with mg.trace() as trace:
            mg.eigh(a, subset_by_index=(300 - count, 299), block=128)
        flops.append(trace.to_frame().flops.sum())
    assert 2 * flops[0] < flops[1] < flops[2] / 10


def test_a_matrix_beyond_the_devices_is_paged(no_cluster, method):
    a = HARD["a beam"]
    with on_threads((1, 2), capacity=a.nbytes // 2):
        pairs = mg.eigh(mg.asarray(a, chunks=50), subset_by_index=(0, 1), block=16)
    check(a, None, *pairs, slice(2))
    assert method() == "iteration"
