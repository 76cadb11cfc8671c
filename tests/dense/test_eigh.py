import numpy as np
import pytest
import scipy.io

import multigpu as mg
from multigpu.dense.spectral import bisection
from tests.support import (
    SPECTRA,
    adjoint,
    hermitian,
    is_near,
    is_orthonormal,
    lower_only,
    spectra,
    spoiled,
    wide,
    with_eigenvalues,
)


def check(a, w, v):
    assert (w.dtype, v.dtype) == (a.real.dtype, a.dtype)
    w = wide(w)
    assert (np.diff(w) >= 0).all()
    assert is_orthonormal(v)
    assert is_near(wide(v) * w[..., None, :] @ adjoint(wide(v)), a, a.dtype)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("block", [None, 16])
def test_any_spectrum(here, dtype, spectrum, block):
    values = spectra(41, dtype)[spectrum]
    for own in (values, values * (-1) ** np.arange(41)):
        a = with_eigenvalues(own, dtype)
        check(a, *mg.eigh(here.put(lower_only(a)), block=block))
    assert is_near(mg.eigvalsh(here.put(a), block=block), np.sort(own), dtype)


@pytest.mark.parametrize(("block", "kind"), [(None, "float32"), (8, "complex128")])
def test_in_chunks(lazy, block, kind):
    a = hermitian((29, 29), kind)
    check(a, *mg.eigh(lazy.put(lower_only(a), (10, 12)), block=block))


STRUCTURED = {
    "diagonal": np.diag([3.0, -1, 3, 0, 7, 2, -1, 0, 5]),
    "the median is an eigenvalue": np.eye(21, k=1) + np.eye(21, k=-1),
    "close pairs": np.diag(abs(np.arange(21.0) - 10)) + np.eye(21, k=1) + np.eye(21, k=-1),
    "ones": np.ones((20, 20)),
    "exchange": np.eye(20)[::-1],
    "one pair": np.pad([[0, 1.0], [1, 0]], (9, 9)),
    "badly scaled": hermitian((30, 30), float) * np.outer(*[np.geomspace(1e-15, 1, 30)] * 2),
    "huge": hermitian((12, 12), float) * 1e300,
    "tiny": hermitian((12, 12), float) * 1e-300,
    "two": np.array([[1.0, 2], [2, 1]]),
}


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.parametrize("block", [None, 4])
def test_structured_matrices(here, name, block):
    a = STRUCTURED[name].copy()
    check(a, *mg.eigh(here.put(a), block=block))


@pytest.mark.parametrize("name", ["bcsstk03", "tumorAntiAngiogenesis_2"])
def test_public_matrices(here, public_matrix, name):
    a = scipy.io.mmread(public_matrix(name), spmatrix=False).toarray()
    check(a, *mg.eigh(here.put(a), block=64))


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (3, 4, 5, 5), (2, 40, 40), (0, 3, 3), (2, 0, 0)])
def test_stacks_and_small_sizes(place, shape):
    a = hermitian(shape, np.complex64)
    given = place.put(lower_only(a + 1j * np.eye(shape[-1], dtype=a.dtype)))
    w, v = mg.eigh(given, block=None if len(shape) == 2 and shape[0] else 2)
    check(a, w, v)
    assert is_near(mg.eigvalsh(given), w, a.dtype)


def test_a_long_stack_of_mixed_scales(here):
    a = hermitian((40_000, 3, 3), float) * np.geomspace(1e-250, 1e250, 40_000)[:, None, None]
    check(a, *mg.eigh(here.put(a)))


@pytest.mark.parametrize("block", [None, 4])
def test_nan_is_located(place, block):
    a = np.eye(12)
    a[9, 5] = np.nan
    with pytest.raises(ValueError, match="nan at row 9, column 5"):
        mg.eigh(place.put(a, 5), block=block)


def test_a_split_that_is_not_accurate_is_refused(no_cluster, monkeypatch):
    right = bisection.unitary_factor
    noise = 1e-9 * hermitian((20, 20), float)[::-1]
    monkeypatch.setattr(bisection, "unitary_factor", lambda *args: spoiled(right(*args), noise))
    with pytest.raises(mg.ConvergenceError):
        mg.eigh(hermitian((20, 20), float), block=8)
