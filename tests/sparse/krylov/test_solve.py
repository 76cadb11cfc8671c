import pickle
import time

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import multigpu as mg
from multigpu.sparse.krylov import gmres
from tests.sparse.matrices import dominant, given, is_close, poisson, read, residual
from tests.support import eps, random

METHODS = ["cg", "gmres", "bicgstab"]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_reaches_the_true_residual(place, dtype, method):
    m, b, rtol = dominant(70, dtype, hermitian=method == "cg"), random(70, dtype), 200 * eps(dtype)
    a = given(place, m)
    plain, helped = (
        mg.sparse.solve(a, place.put(b, 30), method=method, preconditioner=p, rtol=rtol, restart=12)
        for p in (None, mg.sparse.ilu0(a))
    )
    for s in (plain, helped):
        assert (s.x.dtype, s.residuals.shape, s.residuals[0]) == (dtype, (s.iterations + 1,), 1)
        assert s.residuals[-1] <= rtol
        assert residual(m, s.x, b) == pytest.approx(s.residuals[-1], abs=2 * eps(float))
    assert helped.iterations < plain.iterations


@pytest.mark.parametrize("method", METHODS)
def test_the_iterates_are_scipys(place, method):
    m, b = (
        poisson(12) + 0.2j * (method != "cg") * scipy.sparse.eye_array(144, k=1),
        random(144, complex),
    )
    steps = {"maxiter": 1, "restart": 11} if method == "gmres" else {"maxiter": 11}
    expected, _ = getattr(scipy.sparse.linalg, method)(m, b, **steps)
    with pytest.raises(mg.ConvergenceError, match=r"after 11 iterations .* maxiter") as caught:
        mg.sparse.solve(given(place, m.tocsr(), (2, 3)), b, method=method, maxiter=11)
    s = caught.value.result
    assert s.iterations == 11
    assert is_close(s.x, expected, epsilons=1e5)
    assert s.residuals[-1] == pytest.approx(residual(m, expected, b))


@pytest.mark.parametrize(
    ("name", "method", "kind"),
    [
        ("1138_bus", "cg", "ic0"),
        ("mhd1280b", "cg", "jacobi"),
        ("jpwh_991", "gmres", "ilu0"),
        ("jpwh_991", "bicgstab", None),  # its rho vanishes at the second step
        ("young1c", "gmres", "ilu0"),
        ("young1c", "bicgstab", "ilu0"),
    ],
)
def test_public_matrices(place, public_matrix, name, method, kind):
    m = read(public_matrix(name))
    a, b = given(place, m), m @ np.ones(m.shape[0])
    preconditioner = getattr(mg.sparse, kind)(a) if kind else None
    s = mg.sparse.solve(a, b, method=method, preconditioner=preconditioner, restart=100)
    assert residual(m, s.x, b) <= 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_systems_that_end_at_once(place, method):
    a, b = given(place, 2 * scipy.sparse.eye_array(9, format="csr")), random((9, 1))
    s = mg.sparse.solve(a, b, method=method)
    assert s.iterations == 1
    assert is_close(s.x, b / 2)
    assert mg.sparse.solve(a, b, method=method, x0=s.x).iterations == 0
    zero = mg.sparse.solve(a, 0 * b, method=method, x0=b)
    assert (zero.iterations, mg.to_numpy(zero.x).any()) == (0, False)
    for n in (0, 1):
        tiny = given(place, scipy.sparse.csr_array(np.full((n, n), 4.0)))
        assert is_close(mg.sparse.solve(tiny, np.ones(n), method=method).x, np.full(n, 0.25))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_the_size_of_b_does_not_matter(here, method, scale):
    m, b = poisson(5), random(25)
    x = mg.sparse.solve(given(here, m), b * scale, method=method).x
    assert residual(m, mg.to_numpy(x) / scale, b) <= 1e-8


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_a_solution_out_of_range_is_no_success(here, scale):
    with pytest.raises(mg.ConvergenceError):
        mg.sparse.solve(given(here, poisson(3) / scale**0.3), np.full(9, scale))


@pytest.mark.parametrize("method", METHODS)
def test_an_estimate_that_drifts_from_the_truth_is_not_believed(here, method):
    m, b = poisson(16).astype(np.float32), random(256, np.float32)
    with pytest.raises(mg.ConvergenceError, match="float32 allows no less") as caught:
        mg.sparse.solve(given(here, m), b, method=method)
    assert 1e-8 < residual(m, caught.value.result.x, b) < 1e-5


@pytest.mark.parametrize("method", METHODS)
def test_a_system_without_a_solution_raises(place, method):
    m = scipy.sparse.diags_array([1.0, 2, 3, 0, 5, 6]).tocsr()
    with pytest.raises(mg.ConvergenceError) as caught:
        mg.sparse.solve(given(place, m), np.ones(6), method=method)
    assert not caught.value.result.residuals[-1] < 6**-0.5 - 1e-9
    if place.name == "numpy":
        assert pickle.loads(pickle.dumps(caught.value)).result.iterations > 0


def test_gmres_saves_the_second_pass_only_where_it_changes_nothing(here, monkeypatch):
    passes, arnoldi = [], gmres.Gmres._arnoldi
    monkeypatch.setattr(
        gmres.Gmres, "_arnoldi", lambda self, j: passes.append(self._passes) or arnoldi(self, j)
    )
    graded = scipy.sparse.diags_array(np.geomspace(1, 1e-12, 40)).tocsr()
    for m, restart, expected in ((poisson(30), 10, {1, 2}), (graded, 30, {2})):
        passes.clear()
        b = random(m.shape[0])
        with pytest.raises(mg.ConvergenceError) as caught:
            mg.sparse.solve(given(here, m), b, method="gmres", restart=restart, maxiter=2 * restart)
        x, _ = scipy.sparse.linalg.gmres(m, b, restart=restart, maxiter=2)
        assert set(passes) == expected
        assert caught.value.result.residuals[-1] == pytest.approx(residual(m, x, b), rel=1e-3)


def test_long_rows(place):
    m = scipy.sparse.csr_array(np.ones((300, 300)) + np.diag(np.arange(300) % 3 + 1))
    b = random(300)
    assert residual(m, mg.sparse.solve(given(place, m), b).x, b) <= 1e-8


def test_nan_on_one_rank_is_named(place):
    m, b = poisson(6).tolil(), np.ones(36)
    with pytest.raises(ValueError, match="x0 holds nan at row 30"):
        mg.sparse.solve(given(place, m.tocsr()), b, x0=np.where(np.arange(36) == 30, np.nan, 0))
    m[34, 2] = np.inf
    with pytest.raises(ValueError, match="A holds inf at row 34, column 2"):
        mg.sparse.solve(given(place, m.tocsr()), b)


def test_the_tasks_do_not_depend_on_the_iterations(cluster):
    a, b, counts = mg.sparse.asarray(poisson(20)), random(400), {}
    for rtol in (0.5, 1e-10):
        start = time.time()
        s = mg.sparse.solve(a, b, rtol=rtol)
        counts[s.iterations] = sum(task["started"] > start for task in cluster.snapshot()["tasks"])
    assert max(counts) > 10 * min(counts)
    assert set(counts.values()) == {2 * len(cluster.devices) + 1}


def test_on_fewer_workers_than_the_matrix_has_blocks(team):
    m, b = poisson(8), random(64)
    a = mg.sparse.asarray(m)
    preconditioner = mg.sparse.ic0(a)
    with team.using(1):
        s = mg.sparse.solve(a, b, preconditioner=preconditioner)
        assert is_close(a @ b, m @ b)
        assert len(mg.sparse.asarray(a).chunks[0]) == 1
        doubled = 2 * a
    assert residual(2 * m, mg.sparse.solve(doubled, b).x, b) <= 1e-8
    assert s.x.npartitions == 1
    assert residual(m, s.x, b) <= 1e-8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "qmr"}, ValueError, "method"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"rtol": np.nan}, ValueError, "rtol"),
        ({"maxiter": 0}, ValueError, "maxiter"),
        ({"x0": np.ones(3)}, ValueError, r"\(3,\) and \(4, 4\)"),
        ({"x0": np.ones((4, 2))}, ValueError, "shape of the solution"),
        ({"preconditioner": "ilu0"}, TypeError, "mg.sparse.ilu0"),
        ({"preconditioner": np.eye(3)}, ValueError, "shape"),
        ({"preconditioner": np.negative}, TypeError, "mg.sparse.operator"),
        ({"preconditioner": np.eye(4), "method": "lsmr"}, ValueError, "no preconditioner"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mg.sparse.solve(poisson(2), np.ones(4), **options)


def test_rounding_in_single_precision_does_not_hide_the_residual(here):
    m, b = (poisson(39, 1) * 1.1).astype(np.float32), np.ones(39, np.float32)
    with pytest.raises(mg.ConvergenceError, match="float32 allows no less") as caught:
        mg.sparse.solve(given(here, m), b, rtol=1e-6)
    s = caught.value.result
    assert s.residuals[-1] == pytest.approx(residual(m, s.x, b), rel=1e-6)
