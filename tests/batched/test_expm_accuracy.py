import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.batched.expm_suite import FAMILIES, cases
from tests.support import eps, precise_expm, random, relative_error, wide


@pytest.mark.parametrize("family", FAMILIES)
def test_within_ten_times_scipy_or_the_conditioning(here, dtype, family):
    suite = cases(family, dtype)
    assert len(suite) >= 12
    for case in suite:
        n = len(case.a)
        allowed = 10 * max(case.error(scipy.linalg.expm(case.a)), case.floor)
        for copies in (1, 4, 10):  # along the diagonal, to reach each kernel
            result = mg.expm(here.put(np.kron(np.eye(copies, dtype=dtype), case.a)))
            assert case.error(result[-n:, -n:]) <= allowed, (n, np.abs(case.a).max(), copies)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_squarings_that_cancel_cost_no_more_than_the_conditioning(here, dtype):
    """SciPy has no correct digit on some of these."""
    for copies in (1, 4, 10):
        suite = [case for case in cases("non-normal", dtype) if len(case.a) == 7]
        stack = np.array([np.kron(np.eye(copies), case.a) for case in suite])
        for case, result in zip(suite, mg.to_numpy(mg.expm(here.put(stack))), strict=True):
            assert case.error(result[:7, :7]) <= 10 * case.floor


@pytest.mark.parametrize(
    "family", ["stiff generator", "skew-Hermitian", "triangular", "badly scaled"]
)
def test_matrices_that_square_stably_stay_on_the_fast_path(here, monkeypatch, family):
    monkeypatch.delattr("multigpu.backend.careful_expm._expm")
    for case in cases(family, "float64"):
        for copies in (1, 10):
            result = mg.expm(here.put(np.kron(np.eye(copies), case.a)))
            assert np.isfinite(mg.to_numpy(result)).all()


def precise_derivative(a, e):
    n = a.shape[-1]
    return precise_expm(np.block([[wide(a), wide(e)], [0 * wide(a), wide(a)]]))[..., :n, n:]


@pytest.mark.parametrize("n", [1, 2, 5, 16, 35])
def test_frechet(here, dtype, n):
    a = random((3, n, n), dtype) * np.array([1e-9, 0.5, 3], dtype)[:, None, None] / n**0.5
    e = random((3, n, n), dtype, seed=1)
    derivative = precise_derivative(a, e)
    for size in (2.0**-100, 1, 2.0**100):
        results = mg.expm_frechet(here.put(a), here.put(e * size))
        assert [x.dtype for x in results] == [dtype] * 2
        assert relative_error(results[0], precise_expm(a)) < 20 * eps(dtype)
        assert relative_error(wide(results[1]) / size, derivative) < 20 * eps(dtype)


def test_frechet_broadcasts_across_chunks(place):
    a, e = random((4, 1, 3, 3)), random((5, 3, 3), seed=1)
    e[2, 0, 0], e[3] = np.nan, 0
    value, derivative = map(mg.to_numpy, mg.expm_frechet(place.put(a, (3, 1, 2, 3)), e))
    assert value.shape == derivative.shape == (4, 5, 3, 3)
    assert np.isnan(derivative[:, 2]).all()
    assert not derivative[:, 3].any()
    expected = [[scipy.linalg.expm_frechet(x[0], y)[1] for y in e[:2]] for x in a]
    assert relative_error(derivative[:, :2], np.array(expected)) < 1e-13
    assert mg.to_numpy(mg.expm_frechet(place.put(a[:0]), e)[1]).shape == (0, 5, 3, 3)


@pytest.mark.parametrize("shape", [(2, 2), (4, 3, 3)])
def test_frechet_names_both_shapes(shape):
    with pytest.raises(ValueError, match=rf"\(2, 3, 3\) and \({shape[0]}, "):
        mg.expm_frechet(np.ones((2, 3, 3)), np.ones(shape))
