import numpy as np
import pytest

import multigpu as mg
from tests.conftest import Place, on_threads
from tests.support import adjoint, hermitian, is_near, is_orthonormal, lower_only, random, wide


def banded(*diagonals):
    """From (values, offset) pairs, for stacks too."""
    n = diagonals[0][0].shape[-1]
    out = np.zeros((*diagonals[0][0].shape, n))
    for values, k in diagonals:
        assert values.dtype.kind == "f"
        out[..., np.eye(n, k=k, dtype=bool)] = wide(values)
    return out


def awkward(a):
    if a.size and a.ndim > 2:
        huge = float(np.finfo(a.dtype).max) ** 0.7
        a[0], a[1], a[2], a[3] = 0, 1, a[2] * huge, a[3] / huge
    return a


def tridiagonalizes(place, shape, dtype, block=None):
    g = awkward(random(shape, dtype))
    a = g + adjoint(g)
    d, e, q = mg.tridiagonalize(place.put(lower_only(a)), block=block)
    t = banded((d, 0), (e, 1), (e, -1))
    return is_orthonormal(q) and is_near(wide(q) @ t @ adjoint(wide(q)), a, dtype)


def bidiagonalizes(place, shape, dtype, block=None):
    a = awkward(random(shape, dtype))
    d, e, u, vh = mg.bidiagonalize(place.put(a), block=block)
    b = banded((d, 0), (e, 1 if shape[-2] >= shape[-1] else -1))
    unitary = is_orthonormal(u) and is_orthonormal(adjoint(mg.to_numpy(vh)))
    return unitary and is_near(wide(u) @ b @ wide(vh), a, dtype)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (150, 150), (4, 9, 9), (40, 7, 7), (9, 1, 1)])
def test_tridiagonalize(here, dtype, shape):
    assert tridiagonalizes(here, shape, dtype) and tridiagonalizes(here, shape, dtype, 100)


@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 1), (2, 2), (150, 140), (30, 45), (4, 9, 9), (40, 7, 5), (40, 5, 7)]
)
def test_bidiagonalize(here, dtype, shape):
    assert bidiagonalizes(here, shape, dtype) and bidiagonalizes(here, shape, dtype, 100)


@pytest.mark.parametrize("shape", [(30, 30), (4, 3, 5, 5), (0, 0), (0, 3, 3), (2, 0, 0)])
def test_in_chunks_and_empty(place, shape):
    assert tridiagonalizes(place, shape, np.complex128)
    assert bidiagonalizes(place, shape, np.complex128)


@pytest.mark.parametrize("kind", ["float32", "complex128"])
def test_on_a_grid(grid, kind):
    place = Place("dask", None)
    assert tridiagonalizes(place, (23, 23), kind, 5)
    assert bidiagonalizes(place, (19, 14)[:: 1 if kind == "float32" else -1], kind, 3)


STRUCTURED = {
    "zero": np.zeros((9, 9)),
    "diagonal": np.diag(np.arange(9.0)),
    "rank one": np.ones((40, 40)),
    "huge": hermitian((9, 9), complex) * 1e300,
    "tiny": hermitian((9, 9), complex) * 1e-300,
    "graded": hermitian((20, 20), float) * np.outer(*[np.geomspace(1, 1e-150, 20)] * 2),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_structured_matrices_on_a_grid(here, name):
    a = STRUCTURED[name]
    with on_threads((2, 2), here.on_gpu):
        d, e, q = mg.tridiagonalize(mg.asarray(here.put(a)), block=4)
        t = banded((d, 0), (e, 1), (e, -1))
        assert is_orthonormal(q) and is_near(wide(q) @ t @ adjoint(wide(q)), a, a.dtype)
        d, e, u, vh = mg.bidiagonalize(mg.asarray(here.put(a)), block=4)
        assert is_orthonormal(u) and is_near(
            wide(u) @ banded((d, 0), (e, 1)) @ wide(vh), a, a.dtype
        )


@pytest.mark.gpu
def test_several_tiles_of_the_hermitian_product(no_cluster, dtype):
    for shape in ((1, 1), (2, 3)):
        with on_threads(shape, on_gpu=True):
            assert tridiagonalizes(Place("dask_cupy", None), (700, 700), dtype, 96)


def test_nan_is_located_on_a_grid(place):
    a = np.eye(12)
    a[9, 5] = np.nan
    for reduce in (mg.tridiagonalize, mg.bidiagonalize):
        with pytest.raises(ValueError, match="nan at row 9, column 5"):
            reduce(place.put(a, 5), block=4)


@pytest.mark.parametrize("reduce", [mg.tridiagonalize, mg.bidiagonalize])
def test_a_matrix_too_large_for_the_devices_is_refused(here, reduce):
    with pytest.raises(mg.OutOfMemoryError) as caught:
        reduce(here.xp.broadcast_to(here.xp.ones(1), (10**6, 10**6)))
    assert caught.value.needed >= 8 * 10**12 > caught.value.free > 0
