import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import multigpu as mg
from multigpu.backend.select import backend_of
from tests.support import eps, hermitian, random, wide, with_eigenvalues


def check(a, w, v):
    dtype, n = np.result_type(a, np.complex64), a.shape[-1]
    assert (w.dtype, v.dtype, w.shape, v.shape) == (dtype, dtype, a.shape[:-1], a.shape)
    w, v, limit = wide(w), wide(v), 30 * max(n, 1) * eps(dtype)
    norms = abs(wide(a)).sum(axis=-2).max(axis=-1, initial=0)[..., None, None]
    assert (abs(wide(a) @ v - v * w[..., None, :]) <= limit * norms).all()
    assert (abs(np.linalg.norm(v, axis=-2) - 1) <= limit).all()
    if a.dtype.kind == "f" and w.size:
        upper = w.imag > 0
        assert not upper[..., -1].any() and upper.sum() == (w.imag < 0).sum()
        assert (np.roll(w, -1, axis=-1)[upper] == w[upper].conj()).all()


def distance(w, exact):
    """The largest between the two, once they are matched one to one."""
    distances = abs(np.subtract.outer(wide(w), exact))
    return distances[linear_sum_assignment(distances)].max()


@pytest.mark.parametrize(
    "shape", [(1, 1), (70, 70), (2, 40, 40), *((50, n, n) for n in (1, 3, 8, 21))]
)
def test_random_matrices(here, dtype, shape):
    a = random(shape, dtype)
    w, v = mg.eig(here.put(a))
    check(a, w, v)
    values, exact = mg.to_numpy(mg.eigvals(here.put(a))), np.linalg.eigvals(wide(a))
    for at in np.ndindex(shape[:-2]):
        assert max(distance(x[at], exact[at]) for x in (w, values)) < 1e4 * eps(dtype)


def test_structured_matrices(here, dtype):
    graded = np.geomspace(1, 1e-6, 6)
    diagonalizable = [
        np.zeros((6, 6)),
        np.eye(6),
        np.roll(np.eye(6), 1, axis=0),
        np.kron(np.eye(3), [[0, 1], [-1, 0]]),
        with_eigenvalues([1, 1, 1, 2, 2, 3], float),
        hermitian((6, 6), float) / 64 * np.finfo(dtype).max,
        hermitian((6, 6), float) * np.finfo(dtype).tiny * 1e9,
    ]
    others = [np.ones((6, 6)), np.eye(6, k=1), np.tri(6), random((6, 6)) * graded / graded[:, None]]
    a = np.stack(diagonalizable + others).astype(dtype)
    w, v = mg.eig(here.put(a))
    check(a, w, v)
    assert np.linalg.cond(wide(v)[: len(diagonalizable)]).max() < 100
    assert distance(w[-1], np.linalg.eigvals(random((6, 6)))) < 1000 * eps(dtype)


@pytest.mark.parametrize("shape", [(9, 9), (3, 4, 5, 5), (0, 0), (0, 3, 3), (2, 0, 0)])
def test_in_chunks_and_empty(place, shape):
    a = random(shape)
    check(a, *mg.eig(place.put(a, 2)))


def test_bad_input_is_refused(here):
    with pytest.raises(ValueError, match="nan at row 0, column 1"):
        mg.eig(here.put(np.array([[1, np.nan], [0, 1]])))
    with pytest.raises(ValueError, match="square"):
        mg.eigvals(here.put(np.ones((2, 3))))
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.eigvals(here.put(np.full((3, 3), 1e308)))


def test_wrong_vectors_are_refused(here, monkeypatch):
    a = here.put(random((2, 5, 5)))
    right = backend_of(a).eig_stack

    def wrong(x, vectors):
        w, v = right(x, vectors=vectors)
        v[1, 0, 0] += 1e-4
        return w, v

    monkeypatch.setattr(backend_of(a), "eig_stack", wrong)
    with pytest.raises(mg.ConvergenceError, match=r"matrix \(1,\)"):
        mg.eig(a)
