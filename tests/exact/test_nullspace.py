from functools import partial

import numpy as np
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import multigpu as mg
from multigpu.exact import lattice
from multigpu.exact.nullspace import basis_at
from multigpu.runtime.execution.executor import executor_of
from tests.exact.oracles import (
    canonical,
    check,
    digits,
    fmpz_mat,
    hermite,
    index,
    long_integers,
)


def check_at(place, a, chunks="auto"):
    if a.dtype == object:  # which no device array holds
        return check(a, partial(basis_at, a, executor_of(place.put(np.ones(1)))))
    return check(a, partial(mg.integer_nullspace, place.put(a, chunks)))


@st.composite
def systems(draw):
    """Products, so that ranks are often low and minors share factors."""
    m, rank, n = draw(st.integers(1, 6)), draw(st.integers(1, 6)), draw(st.integers(2, 9))
    entries = st.integers(-9, 9) | st.sampled_from([0, 2, 12, 2**20])
    left, right = (
        draw(arrays(np.int64, shape, elements=entries, fill=st.nothing()))
        for shape in ((m, rank), (rank, n))
    )
    return left @ right


def test_any_system_agrees_with_flints_rank_and_hermite_form(place):
    @settings(max_examples={"numpy": 150, "cupy": 150}.get(place.name, 6))
    @given(systems())
    def agrees(a):
        check_at(place, a)

    agrees()


def test_the_lattice_has_the_solutions_that_the_echelon_basis_misses(place):
    rational, whole = check_at(place, np.array([[2, 3, 5]]))
    assert rational.T.tolist() == [[-3, 2, 0], [-5, 0, 2]]
    for basis, has_it in ((whole, True), (rational, False)):
        assert (hermite(np.c_[basis, [1, 1, -1]])[:2] == hermite(basis)) == has_it


AWKWARD = {
    "no equations": np.zeros((0, 3), int),
    "no unknowns": np.zeros((2, 0), int),
    "zero": np.zeros((2, 3), int),
    "only the zero solution": digits(5, 3),
    "zero rows and columns": digits(5, 8) * [0, 1, 1, 0, 1, 1, 1, 0] * np.c_[[0, 1, 0, 1, 1]],
    "dependent rows and columns": digits(3, 5)[[0, 0, 1, 0, 2, 1]][:, [0, 0, 1, 1, 2, 3, 4]],
    "the ends of int64": np.array([[-(2**63), 2**63 - 1, 1, 0], [2**31, -(2**31), 2**32, -1]]),
    "beyond 64 bits": long_integers(3, 6, 200),
    "many congruences": np.hstack([np.diag([4, 6, 12, 36, 8]), digits(5, 6)]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_systems(place, name):
    check_at(place, AWKWARD[name])


def test_digits_that_overflow_machine_integers_give_one_answer_everywhere(place):
    a = digits(40, 60)
    rational, whole = check_at(place, a, chunks=(25, 35))
    assert abs(rational).max() > 2**160
    assert abs(whole).max() < 2**11
    assert whole.tolist() == mg.integer_nullspace(a).tolist()


@pytest.mark.parametrize(("name", "nullity"), [("e_coli_core", 27), ("n3c4-b4", 10)])
def test_public_networks(place, public_matrix, name, nullity):
    _, whole = check_at(place, scipy.io.mmread(public_matrix(name), spmatrix=False).toarray())
    assert (whole.shape[1], index(whole)) == (nullity, 1)


def test_a_reaction_has_its_textbook_coefficients(here):
    # KMnO4 + HCl -> KCl + MnCl2 + H2O + Cl2, by K, Mn, O, H and Cl
    left = [[1, 0], [1, 0], [4, 0], [0, 1], [0, 1]]
    right = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 2, 0], [1, 2, 0, 2]])
    for basis in check_at(here, np.hstack([left, -right])):
        assert basis.T.tolist() == [[2, 16, 2, 2, 8, 5]]


@settings(max_examples=100)
@given(systems())
def test_a_lattice_that_is_too_costly_to_reduce_is_still_whole(a):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lattice, "_LLL_BUDGET", 0)
        check(a, partial(mg.integer_nullspace, a))


def test_integers_with_more_digits_than_python_prints(here):
    a = np.array([[10**4400 + 1, 3 * 10**4400, 7], [2, 5, -(10**4400)]])
    basis = basis_at(a, executor_of(here.put(np.ones(1))), lattice=True)
    assert basis.T.tolist() == canonical(a)


@pytest.mark.gpu
def test_a_large_system_on_a_gpu(no_cluster):
    import cupy

    a = digits(300, 370)
    basis = mg.integer_nullspace(cupy.asarray(a), lattice=False)
    assert basis.tolist() == mg.integer_nullspace(a, lattice=False).tolist()
    assert (fmpz_mat(a) * fmpz_mat(basis)).is_zero()


def test_every_worker_takes_primes_and_then_vectors(team, monkeypatch):
    monkeypatch.setattr(
        "multigpu.runtime.execution.graph.EMBEDDED_BYTES", 0
    )  # as a large system travels
    a = digits(30, 38)  # which takes six primes
    operand = mg.asarray(a)
    with mg.trace() as trace:
        assert mg.integer_nullspace(operand, lattice=False).T.tolist() == canonical(a)
    workers = trace.to_frame().groupby("task")["worker"].nunique()
    assert workers["eliminate"] == workers["rebuild"] == len(team.devices)
