"""Fewer singular vectors than the reduced form has, and more."""

import numpy as np
import pytest

import multigpu as mg
from multigpu.dense.spectral import truncated
from multigpu.dense.subspace import tiles
from multigpu.dense.subspace.operators import Tuning
from tests.support import (
    SPECTRA,
    adjoint,
    check_triplets,
    eps,
    is_near,
    is_orthonormal,
    random,
    spectra,
    wide,
    with_singular_values,
)


@pytest.fixture(autouse=True)
def narrow_blocks(monkeypatch):
    """A GPU's blocks would be too wide for matrices of this order to be iterated on."""
    monkeypatch.setitem(tiles.TUNING, "cuda", Tuning(8, 4.0))


def steps_of(trace):
    return (trace.to_frame().task == "iterate").sum()


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_any_spectrum(here, dtype, spectrum):
    shape = (130, 100)[:: 1 if (SPECTRA.index(spectrum) + dtype.num) % 2 else -1]
    a = with_singular_values(shape, spectra(100, dtype)[spectrum], dtype)
    check_triplets(a, *mg.svd(here.put(a), k=5, block=64), 5, 400 * eps(dtype))


def test_small_singular_values_keep_their_absolute_accuracy(here):
    a = with_singular_values((200, 100), 10.0 ** -(2.5 * np.arange(100)), float)
    with mg.trace() as trace:
        check_triplets(a, *mg.svd(here.put(a), k=6, block=64), 6, 400 * eps(float))
    assert 0 < steps_of(trace) < 8


@pytest.mark.parametrize("chunks", [(90, -1), (-1, 30), (70, 45)])
def test_chunks_of_any_shape_are_read_where_they_lie(lazy, chunks):
    a = with_singular_values((260, 110), 1 / np.arange(1, 111), complex)
    check_triplets(a, *mg.svd(lazy.put(a, chunks), k=3, block=32), 3, 400 * eps(float))


def test_on_a_grid(grid):
    a = with_singular_values((390, 420), 0.8 ** np.arange(390), np.complex64)
    check_triplets(a, *mg.svd(mg.asarray(a, chunks=(100, 150)), k=4), 4, 400 * eps(a.dtype))


def test_a_flat_spectrum_takes_longer_and_is_still_right(here):
    steps = []
    for values in (1 / np.arange(1, 151), np.linspace(1, 0.99, 150)):
        a = with_singular_values((200, 150), values, float)
        with mg.trace() as trace:
            check_triplets(a, *mg.svd(here.put(a), k=4, block=64), 4, 400 * eps(float))
        steps.append(trace.to_frame().flops.sum())
    assert 2 * steps[0] < steps[1]


def test_an_iteration_that_falls_short_leaves_it_to_the_whole(here, monkeypatch):
    monkeypatch.setattr(truncated, "_LEAST_PRODUCTS", 1)
    a = with_singular_values((120, 100), np.linspace(1, 0.99, 100), float)
    with mg.trace() as trace:
        check_triplets(a, *mg.svd(here.put(a), k=2, block=64), 2, 400 * eps(float))
    assert steps_of(trace) and "panel" in set(trace.to_frame().task)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_scales_and_integers(here, scale):
    a = np.random.default_rng(0).integers(-9, 9, (120, 100))
    exact = np.linalg.svdvals(a)[:2]
    for given, factor in ((a * scale, scale), (a, 1)):
        assert is_near(wide(mg.svdvals(here.put(given), k=2, block=64)) / factor, exact, float)


def test_nan_is_located(place):
    a = np.ones((120, 100))
    a[101, 57] = np.inf
    with pytest.raises(ValueError, match="a holds inf at row 101, column 57"):
        mg.svdvals(place.put(a, 40), k=2, block=32)


@pytest.mark.parametrize("shape", [(9, 9), (40, 6), (6, 40), (2, 7, 5), (2, 5, 7)])
def test_small_matrices_and_stacks_are_cut(place, shape):
    a = random(shape, np.complex64)
    u, s, vh = mg.to_numpy(mg.svd(place.put(a), k=3))
    for at in np.ndindex(shape[:-2]):
        check_triplets(a[at], u[at], s[at], vh[at], 3, 400 * eps(a.dtype))
    assert is_near(mg.svdvals(place.put(a), k=3), s, a.dtype)


@pytest.mark.parametrize(
    "shape", [(5, 5), (9, 7), (70, 3), (3, 20), (2, 7, 4), (2, 4, 7), (3, 0), (0, 4, 2)]
)
def test_full_matrices(place, shape):
    a, (m, n) = random(shape, complex), shape[-2:]
    a[..., :1, :] = a[..., -1:, :]
    u, s, vh = mg.to_numpy(mg.svd(place.put(a), full_matrices=True))
    assert (u.shape, vh.shape) == ((*shape[:-2], m, m), (*shape[:-2], n, n))
    assert is_orthonormal(u) and is_orthonormal(adjoint(vh))
    k = min(m, n)
    assert is_near(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, a.dtype)


@pytest.mark.parametrize(
    "options", [*({"k": k} for k in (0, -1, 4, 1.0, True, "2")), {"k": 1, "full_matrices": True}]
)
def test_a_bad_k_is_refused_before_the_entries_are_read(options):
    with pytest.raises(ValueError, match=r"\bk\b"):
        mg.svd(np.full((5, 3), np.nan), **options)
