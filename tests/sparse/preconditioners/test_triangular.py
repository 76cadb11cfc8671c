import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve_triangular

import multigpu as mg
from multigpu.backend.select import CPU, cuda_backend
from tests.sparse.matrices import dominant, given, is_close, poisson, read
from tests.support import backward_error, eps, random, transposed


@pytest.mark.parametrize("lower", [True, False])
def test_solves_with_the_triangle_and_its_transposes(place, dtype, lower):
    m = dominant(45, dtype)
    dense = (np.tril if lower else np.triu)(m.toarray())
    t = mg.sparse.TriangularSolver(given(place, m), lower=lower)
    for trans, shape in (("N", 45), ("T", (45, 3)), ("C", (45, 1))):
        b = random(shape, dtype)
        x = t.solve(place.put(b, 10), trans=trans)
        assert (x.shape, x.dtype) == (b.shape, dtype)
        assert backward_error(transposed(dense, trans), x, b) < 45 * eps(dtype)


def test_a_unit_diagonal_and_the_other_triangle_are_not_read(place):
    below = np.tril(random((20, 20)), -1) / 9
    m = scipy.sparse.csr_array(np.where(np.tri(20, k=-1), below, np.nan))
    b = random((20, 2), complex)
    t = mg.sparse.TriangularSolver(given(place, m, (2, 2)), unit_diagonal=True)
    assert is_close(t.solve(b), np.linalg.solve(below + np.eye(20), b))
    assert is_close(t.solve(b[:, :0]), b[:, :0])


def test_levels(place):
    a, across = given(place, poisson(13)), np.add.outer(range(13), range(13)).ravel()
    assert mg.sparse.TriangularSolver(a).levels.tolist() == across.tolist()
    assert mg.sparse.TriangularSolver(a, lower=False).levels.tolist() == across[::-1].tolist()


@pytest.mark.parametrize("name", ["1138_bus", "jpwh_991", "young1c"])
def test_public_matrices(place, public_matrix, name):
    m = read(public_matrix(name))
    b, lower = random(m.shape[0], m.dtype), scipy.sparse.tril(m, format="csr")
    x = mg.sparse.TriangularSolver(given(place, m)).solve(b)
    assert is_close(x, spsolve_triangular(lower, b), epsilons=len(b))


def test_the_analysis_is_done_once(here, monkeypatch):
    sparse, made = (cuda_backend() if here.on_gpu else CPU).sparse, []
    analyse = sparse.triangular
    monkeypatch.setattr(sparse, "triangular", lambda *a, **k: made.append(1) or analyse(*a, **k))
    m = dominant(30)
    t = mg.sparse.TriangularSolver(given(here, m))
    for seed, sides in enumerate([(), (4,), (), (2,), (2,)]):
        b = random((30, *sides), seed=seed)
        assert backward_error(np.tril(m.toarray()), t.solve(b), b) < 30 * eps(float)
    assert len(made) == 1


def test_errors_name_the_global_row(place):
    m = dominant(40).tolil()
    t = mg.sparse.TriangularSolver(given(place, m.tocsr()))
    with pytest.raises(ValueError, match="b holds inf at row 33"):
        t.solve(np.where(np.arange(40) == 33, np.inf, 1))
    m[31, 31] = m[38, 38] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.sparse.TriangularSolver(given(place, m.tocsr()))
    assert caught.value.index == 31
    m[29, 3] = np.nan
    with pytest.raises(ValueError, match="T holds nan at row 29, column 3"):
        mg.sparse.TriangularSolver(given(place, m.tocsr()))


def test_overflow_raises(here):
    m = scipy.sparse.diags_array([1e200, 1.0], offsets=[-1, 0], shape=(4, 4))
    with pytest.raises(np.linalg.LinAlgError, match="overflows"):
        mg.sparse.TriangularSolver(given(here, m.tocsr())).solve(np.ones(4))


def test_a_solver_of_this_process_follows_its_operand_and_closes(lazy):
    m, b = dominant(20), random(20)
    with mg.sparse.TriangularSolver(m) as t:
        x = t.solve(lazy.put(b), trans="T")
        assert "shape (20, 20)" in repr(t)
        with pytest.raises(ValueError, match=r"\(3,\) and \(20, 20\)"):
            t.solve(np.ones(3))
    assert hasattr(x, "dask")
    assert backward_error(np.tril(m.toarray()).T, x, b) < 20 * eps(float)
    with pytest.raises(ValueError, match="closed"):
        t.solve(b)
