import logging

import numpy as np
import pytest
import scipy.linalg

import multigpu as mg
from tests.support import (
    backward_error,
    definite,
    eps,
    lower_only,
    random,
    with_eigenvalues,
    with_singular_values,
)


@pytest.fixture
def fell_back(caplog):
    caplog.set_level(logging.INFO, "multigpu")
    return lambda: "solving in full" in caplog.text


@pytest.mark.parametrize(
    ("assume_a", "kind", "block"),
    [
        ("pos", float, 32),
        ("pos", complex, None),
        ("gen", float, None),
        ("gen", complex, 32),
        ("her", complex, 32),
        ("sym", complex, 32),
    ],
)
def test_the_backward_error_is_that_of_double_precision(place, fell_back, assume_a, kind, block):
    a, b = definite(70, kind), random((70, 3), kind) * [1e-200, 1, 0]
    a = {"gen": a[::-1].copy(), "her": -a, "sym": np.tril(a) + np.tril(a, -1).T}.get(assume_a, a)
    given = place.put(a if assume_a == "gen" else lower_only(a))
    x = mg.to_numpy(mg.solve(given, b, assume_a=assume_a, precision="mixed", block=block))
    assert x.dtype == a.dtype
    assert backward_error(a, x[:, :2], b[:, :2]) < 2 * eps(float)
    assert not x[:, 2].any()
    assert not fell_back()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scales_beyond_single_precision(here, fell_back, scale):
    a, b = definite(40) * scale, random(40)
    assert backward_error(a, mg.solve(here.put(a), b, precision="mixed"), b) < 2 * eps(float)
    assert not fell_back()


@pytest.mark.parametrize("assume_a", ["gen", "pos"])
def test_a_stall_falls_back_to_double_precision(place, fell_back, assume_a):
    a, b = with_eigenvalues(np.geomspace(1, 1e-11, 60), float), random(60)
    x = mg.solve(place.put(a), b, assume_a=assume_a, precision="mixed", block=32)
    assert backward_error(a, x, b) < 8 * eps(float)
    assert fell_back()


def test_a_consistent_right_hand_side_does_not_hide_a_singular_matrix(here):
    a = with_singular_values((30, 30), np.r_[np.ones(29), 0], float)
    with pytest.warns(mg.IllConditionedWarning):
        mg.solve(here.put(a), a @ np.ones(30), precision="mixed")


def test_errors_are_those_of_the_full_solve(here):
    with pytest.raises(mg.NotPositiveDefiniteError):
        a = with_eigenvalues(np.r_[np.ones(29), -1e-10], float)
        mg.solve(here.put(a), a @ np.ones(30), assume_a="pos", precision="mixed")
    with pytest.raises(mg.SingularMatrixError):
        mg.solve(here.put(np.ones((3, 3))), np.ones(3), precision="mixed")
    with pytest.raises(ValueError, match="b holds nan at row 1"):
        mg.solve(here.put(np.eye(2)), [1, np.nan], precision="mixed")
    with pytest.raises(ValueError, match="'full', 'mixed'"):
        mg.solve(np.eye(2), [1, 1], precision="half")


@pytest.mark.parametrize("a", [scipy.linalg.hilbert(3).astype("f4"), np.stack([definite(3)] * 2)])
def test_single_precision_and_stacks_are_solved_in_full(here, a):
    b = np.ones((3, 1), a.dtype)
    both = [mg.to_numpy(mg.solve(here.put(a), b, precision=p)) for p in ("mixed", "full")]
    assert np.array_equal(*both)


def test_later_products_are_not_rounded_to_tf32(here):
    mg.solve(here.put(definite(300)), np.ones(300), precision="mixed")
    a = random((256, 256), np.float32)
    assert abs(mg.to_numpy(mg.matmul(here.put(a), here.put(a))) - a @ a).max() < 1e-4
