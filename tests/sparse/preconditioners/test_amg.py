import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import multigpu as mg
from multigpu.sparse.preconditioners.multigrid import set_up
from tests.conftest import on_threads
from tests.sparse.matrices import (
    arrow,
    diffusion,
    given,
    phased,
    poisson,
    reachable,
    read,
    residual,
)
from tests.support import adjoint, random, wide


@pytest.fixture(autouse=True)
def small_levels_are_shared(monkeypatch):
    monkeypatch.setattr(set_up, "_GATHERED_BELOW", {"cpu": 100, "cuda": 100})


def iterations(a, m, near_null=None, b=None, **options):
    """`a` is the operand, and `m` the same on the host."""
    b, rtol = random((m.shape[0],), m.dtype) if b is None else b, reachable(m.dtype)
    inverse = mg.sparse.amg(a, near_null=near_null)
    s = mg.sparse.solve(a, b, preconditioner=inverse, rtol=rtol, **{"maxiter": 200} | options)
    assert residual(m, s.x, b) <= rtol
    return s.iterations


def test_it_solves_everywhere(place, dtype):
    m, phases = phased(poisson(50), dtype)
    assert iterations(given(place, m), m, phases) <= 12


def test_iterations_grow_neither_with_the_mesh_nor_with_the_ranks(here):
    counts = [iterations(given(here, m), m) for m in (poisson(10, 3), poisson(30, 3))]
    m, levels = poisson(30, 3), []
    for ranks in (1, 4):
        with on_threads((ranks, 1), here.on_gpu):
            counts.append(iterations(a := mg.sparse.asarray(m), m))
            assert len(a.chunks[0]) == ranks
            levels.append(mg.sparse.amg(a).levels)
    assert max(counts) <= min(min(counts) + 2, 10)
    assert levels[0][:2] == levels[1][:2] and levels[0][0] == (27000, m.nnz) and len(levels[0]) > 2


def test_it_takes_about_as_many_iterations_as_pyamg(here):
    pyamg, history = pytest.importorskip("pyamg"), []
    m, b = pyamg.gallery.poisson((24, 24, 24), format="csr"), np.ones(24**3)
    pyamg.smoothed_aggregation_solver(m).solve(b, tol=1e-8, accel="cg", residuals=history)
    assert iterations(given(here, m), m, b=b) <= 1.3 * (len(history) - 1)


def test_a_cycle_is_hermitian_and_positive_definite(here):
    m, phases = phased(poisson(18), complex)
    with on_threads((3, 1), here.on_gpu):
        cycle = wide(mg.sparse.amg(mg.sparse.asarray(m), near_null=phases).solve(np.eye(324)))
    assert abs(cycle - adjoint(cycle)).max() < 1e-12
    values = np.linalg.eigvals(cycle @ m.toarray()).real
    assert values.min() > 0.5 and values.max() < 1 + 1e-10


HARD = {
    "jumps": diffusion(np.kron(1e6 ** (random((5, 5, 5), float) > 0), np.ones((4, 4, 4)))),
    "anisotropic": sp.kronsum(poisson(60, 1), 1e-3 * poisson(60, 1), "csr"),
    "huge": 1e200 * poisson(40),
    "tiny": 1e-200 * poisson(40),
    "tiny and single": (1e-25 * poisson(40)).astype("f"),
    "huge and single": (1e25 * poisson(40)).astype("f"),
    "with lone rows": sp.block_diag([sp.eye_array(3000), poisson(40)], "csr"),
    "diagonal": sp.diags_array(np.arange(1.0, 900), format="csr"),
    "with full rows": arrow(900, (0, 450)),
    "one row": sp.csr_array([[2.0]]),
}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", HARD)
def test_hard_matrices(here, name, ranks):
    with on_threads((ranks, 1), here.on_gpu):
        assert iterations(mg.sparse.asarray(HARD[name]), HARD[name]) <= 15


def test_full_rows_do_not_fill_the_set_up():
    m = arrow(20_000, (0, 10_000)) + poisson(20_000, 1)
    tracemalloc.start()
    mg.sparse.amg(m)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 12 * m.nnz


def truss(n):
    """Bars join each node of a square to its eight neighbours, and one side is held."""
    x, y = np.indices((n, n)).reshape(2, -1)
    bars = []
    for dx, dy in (1, 0), (0, 1), (1, 1), (1, -1):
        ends = np.flatnonzero((x + dx < n) & (y + dy < n) & (y + dy >= 0))
        eye = sp.eye_array(n * n, format="csr")
        bars.append(sp.kron(eye[ends + dx * n + dy] - eye[ends], [[dx, dy]] / np.hypot(dx, dy)))
    strain = sp.vstack(bars, "csc")[:, 2 * n :]
    motions = np.stack([[x * 0 + 1, x * 0], [x * 0, x * 0 + 1], [-y, x]]).T.reshape(-1, 3)
    return sp.csr_array(strain.T @ strain), motions[2 * n :].astype(float)


@pytest.mark.parametrize("blocksize", [None, 2])
def test_rigid_motions_help_in_elasticity(here, blocksize):
    m, motions = truss(40)
    with on_threads((3, 1), here.on_gpu):
        a = mg.sparse.asarray(m, blocksize=blocksize)
        assert iterations(a, m, motions) <= min(15, iterations(a, m) / 2)
        assert iterations(a, m, np.tile(motions, 2)) <= 15


def test_a_singular_matrix_with_a_right_hand_side_in_its_range(here):
    m = poisson(50)
    m -= sp.diags_array(m.sum(axis=1))
    assert iterations(given(here, m), m, b=m @ random((2500,), float)) <= 14
    with pytest.raises(mg.ConvergenceError):
        iterations(given(here, m), m, b=np.ones(2500), maxiter=40)


@pytest.mark.parametrize("count", [5, 400])
def test_many_floating_bodies(here, count):
    weights = np.random.default_rng(0).uniform(1, 2, (count, 1, 1))
    m = sp.block_diag([poisson(30), *(weights * poisson(3, 1).toarray())], "csr")
    m -= sp.diags_array(m.sum(axis=1))
    assert iterations(given(here, m), m, b=m @ random((m.shape[0],), float)) <= 14


def test_boundary_conditions_as_rows_of_the_identity(here):
    inside = np.pad(np.ones((38, 38)), 1).ravel()
    m = sp.csr_array(sp.diags_array(1e6 * inside) @ poisson(40) + sp.diags_array(1 - inside))
    assert iterations(given(here, m), m, b=inside, method="gmres") <= 12


def test_convection(here):
    upwind = sp.diags_array([-1.0, 1], offsets=[-1, 0], shape=(40, 40))
    m = sp.csr_array(poisson(40) + 0.3 * sp.kronsum(upwind, upwind))
    assert iterations(given(here, m), m, method="gmres") <= 20


def test_an_indefinite_matrix_gets_an_error_or_its_solution(here):
    m = sp.csr_array(poisson(30) - 0.3 * sp.eye_array(900))
    with pytest.raises(mg.ConvergenceError):
        iterations(given(here, m), m, method="gmres", maxiter=5)
    assert iterations(given(here, m), m, method="gmres", restart=200) <= 200


def test_it_serves_eigsh_and_many_right_hand_sides(place):
    m, b = poisson(40), random((1600, 3), float)
    inverse = mg.sparse.amg(a := given(place, m))
    w, _ = mg.sparse.eigsh(a, 1, preconditioner=inverse, maxiter=15)
    np.testing.assert_allclose(wide(w), 4 - 4 * np.cos(np.pi / 41), rtol=1e-9)
    assert residual(m, mg.sparse.solve(a, b, preconditioner=inverse, maxiter=13).x, b) <= 1e-8


def test_it_is_made_again_for_other_row_blocks(team):
    m = poisson(40)
    uneven = mg.sparse.from_row_blocks([team.client.scatter(x) for x in (m[:9], m[9:50], m[50:])])
    for a, source in (mg.sparse.asarray(m), m), (uneven, uneven), (mg.sparse.asarray(m), uneven):
        inverse = mg.sparse.amg(source)
        assert (
            mg.sparse.solve(a, np.ones(1600), preconditioner=inverse, maxiter=30).iterations <= 12
        )
        inverse.update(2 * m)
        assert residual(2 * m, inverse.solve(m @ (x := random((1600,), float))), m @ x) < 0.1


def test_bad_input(place):
    m = poisson(30).tolil()
    a = given(place, m.tocsr())
    for vectors, error, words in [
        (np.ones(899), ValueError, "near_null"),
        (np.ones((900, 33)), ValueError, "1 to 32 columns"),
        (np.ones(900, complex), TypeError, "real and imaginary"),
        (np.ones((900, 2)) * [1, 0], ValueError, "column 1 of near_null is zero"),
        (np.r_[np.ones(899), np.nan], ValueError, "near_null holds nan at row 899"),
    ]:
        with pytest.raises(error, match=words):
            mg.sparse.amg(a, near_null=vectors)
    m[800, 800] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.sparse.amg(given(place, m.tocsr()))
    assert caught.value.index == 800
    m[800, 800] = np.inf
    with pytest.raises(ValueError, match="A holds inf at row 800"):
        mg.sparse.amg(given(place, m.tocsr()))


def test_a_power_network(here, public_matrix):
    m = read(public_matrix("1138_bus"))
    assert iterations(given(here, m), m) <= 40
