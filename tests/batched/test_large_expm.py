import numpy as np
import pytest

import multigpu as mg
from tests.support import eps, precise_expm, random, relative_error, unitary


@pytest.mark.parametrize("norm", [1e-6, 1, 30])
def test_every_dtype_and_norm(here, dtype, norm):
    a = random((37, 37), dtype) * (norm / 12)
    e = mg.expm(here.put(a), block=16)
    assert e.dtype == dtype
    assert relative_error(e, precise_expm(a)) < 10 * max(norm, 1) * eps(dtype)


def test_in_chunks(lazy):
    a = random((37, 37), complex)
    assert relative_error(mg.expm(lazy.put(a, 10), block=16), precise_expm(a)) < 100 * eps(float)


@pytest.mark.parametrize(
    ("a", "expected"),
    [
        ([[1, 1e17], [0, -1]], [[np.e, 1e17 * np.sinh(1)], [0, 1 / np.e]]),
        (
            [[-247.044225955, 0], [6283.1853, -6283.1853]],
            [[5.129273793069993e-108, 0], [5.339202199045946e-108, 0]],
        ),
        ([[-1e200, 0], [0, -1]], [[0, 0], [0, 1 / np.e]]),
    ],
)
def test_stiff_and_badly_scaled(here, a, expected):
    e = mg.to_numpy(mg.expm(here.put(np.array(a)), block=1))
    assert np.allclose(e, expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_gives_nan(place, bad):
    assert np.isnan(mg.to_numpy(mg.expm(place.put(np.diag([1, bad, 1])), block=2))).all()


def test_squarings_that_cancel_are_reported(here):
    q = unitary(6)
    with pytest.warns(mg.IllConditionedWarning, match="far from normal"):
        mg.expm(here.put(q @ (300 * np.eye(6, k=1) - np.eye(6)) @ q.T), block=4)
