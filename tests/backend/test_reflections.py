"""The kernels for Householder reflections, against the array expressions."""

import numpy as np
import pytest

from multigpu.backend import columnwise
from tests.support import eps, random, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [(300, 1, 1), (37, 7, 5), (9, 3, 6), (3, 1100, 2)])
def test_the_kernels_reflect_as_their_twin_does(dtype, shape):
    import cupy

    from multigpu.backend.cuda.reflections import reflections_for

    a = random(shape, dtype)
    a[1, :, 0] = 0
    there = cupy.asarray(a)
    tau = columnwise.geqrf(reflections_for(there), there)
    assert relative_error(tau, columnwise.geqrf(columnwise.Reflections(np), a)) < 50 * eps(dtype)
    # One of the matrices may be zero, and must then stay so.
    errors, sizes = (np.linalg.norm(x, axis=(1, 2)) for x in (there.get() - a, a))
    assert (errors <= 50 * eps(dtype) * sizes).all()


def test_nan_beside_zeros_is_not_negligible():
    import cupy

    from multigpu.backend.cuda.reflections import reflections_for

    a = cupy.asarray([[[np.nan], [0.0]]])
    assert np.isnan(columnwise.geqrf(reflections_for(a), a).get()).all()
    assert np.isnan(a.get()).all()
