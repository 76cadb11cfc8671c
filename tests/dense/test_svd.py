import numpy as np
import pytest
import scipy.io

import multigpu as mg
from multigpu.dense.spectral import polar_svd
from tests.support import (
    SPECTRA,
    adjoint,
    is_near,
    is_orthonormal,
    random,
    spectra,
    spoiled,
    wide,
    with_singular_values,
)


def check(a, u, s, vh):
    assert (u.dtype, s.dtype, vh.dtype) == (a.dtype, a.real.dtype, a.dtype)
    assert s.shape == (*a.shape[:-2], min(a.shape[-2:]))
    s = wide(s)
    assert (np.diff(s) <= 0).all() and (s >= 0).all()
    assert is_orthonormal(u) and is_orthonormal(adjoint(mg.to_numpy(vh)))
    assert is_near(wide(u) * s[..., None, :] @ wide(vh), a, a.dtype)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("shape", "block"), [((33, 33), 16), ((21, 40), 16), ((140, 130), None)])
def test_any_spectrum(here, dtype, spectrum, shape, block):
    values = spectra(min(shape), dtype)[spectrum]
    a = with_singular_values(shape, values, dtype)
    check(a, *mg.svd(here.put(a), block=block))
    assert is_near(mg.svdvals(here.put(a), block=block), np.sort(values)[::-1], dtype)


@pytest.mark.parametrize(
    ("shape", "block"), [((25, 30), None), ((300, 9), None), ((9, 300), None), ((20, 14), 8)]
)
def test_in_chunks(lazy, shape, block):
    a = random(shape, complex)
    check(a, *mg.svd(lazy.put(a, 50 if max(shape) > 50 else 11), block=block))


GRADES = np.geomspace(1e-30, 1, 30)
STRUCTURED = {
    "ones": np.ones((20, 20)),
    "nilpotent": np.eye(20, k=3),
    "rows scaled": random((30, 30)) * GRADES[:, None],
    "columns scaled": random((30, 30)) * GRADES,
    "both scaled": random((30, 30)) * GRADES**0.5 * GRADES[::-1, None] ** 0.5,
    "Kahan": (np.eye(40) - 0.6 * np.triu(np.ones((40, 40)), 1)) * 0.8 ** np.arange(40)[:, None],
    "huge": random((12, 12)) * 1e300,
    "tiny": random((20, 12)) * 1e-300,
    "one entry": np.array([[-3.0]]),
}


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("block", [None, 8])
def test_structured_matrices(here, name, block):
    check(STRUCTURED[name], *mg.svd(here.put(STRUCTURED[name]), block=block))


@pytest.mark.parametrize("name", ["west0067", "west0479", "ash219"])
def test_public_matrices(here, public_matrix, name):
    a = scipy.io.mmread(public_matrix(name), spmatrix=False).toarray().astype(float)
    check(a, *mg.svd(here.put(a), block=128))


@pytest.mark.parametrize(
    "shape",
    [(0, 0), (3, 0), (0, 3), (9, 1), (3, 4, 5, 3), (6, 3, 5), (3, 40, 35), (0, 3, 2), (2, 0, 3)],
)
def test_stacks_and_small_sizes(place, shape):
    a = random(shape, np.complex64)
    if a.size and a.ndim > 2:
        a[..., 0, :, :], a[..., 1, :, :] = 0, 1
    u, s, vh = mg.svd(place.put(a))
    check(a, u, s, vh)
    assert is_near(mg.svdvals(place.put(a)), s, a.dtype)


def test_a_long_stack_of_mixed_scales(here):
    a = random((40_000, 3, 2)) * np.geomspace(1e-250, 1e250, 40_000)[:, None, None]
    check(a, *mg.svd(here.put(a)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(800, 800), (900, 780)])
def test_what_the_fast_routine_would_perturb_is_done_again(no_cluster, dtype, shape):
    import cupy

    a = with_singular_values(shape, spectra(shape[1], dtype)["graded"], dtype)
    check(a, *mg.svd(cupy.asarray(a)))


def test_an_inaccurate_polar_factor_is_tried_again_and_then_refused(no_cluster, monkeypatch):
    right, a, noises = polar_svd.unitary_factor, random((20, 20)), [0, 1e-9]
    monkeypatch.setattr(
        polar_svd, "unitary_factor", lambda *args: spoiled(right(*args), noises.pop())
    )
    check(a, *mg.svd(a, block=8))
    noises += [1e-9] * 3
    with pytest.raises(mg.ConvergenceError):
        mg.svd(a, block=8)
