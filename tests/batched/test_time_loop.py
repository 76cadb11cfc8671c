import threading
import time
import traceback
from collections import namedtuple

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from tests.conftest import on_threads, parameters
from tests.support import eventually, random, solves


@pytest.fixture(params=parameters(["numpy", "cupy"]))
def slabs(request):
    """A function that puts an array on three ranks of threads."""
    with on_threads((3, 1), request.param == "cupy") as executor:
        yield lambda x: mg.asarray(executor.backend.xp.asarray(x), chunks=4)


def douglas(u, r, periodic):
    change = sum(
        mg.matmul_tridiagonal(r, -2 * r, r, u, axis=k, periodic=periodic) for k in range(u.ndim)
    )
    for k in range(u.ndim):
        change = mg.solve_tridiagonal(-r / 2, 1 + r, -r / 2, change, axis=k, periodic=periodic)
    u += change
    return u


def looped(step, state, *fields, steps):
    for _ in range(steps):
        state = step(state, *fields)
    return state


@pytest.mark.parametrize("periodic", [False, True])
def test_adi_steps_equal_a_loop(place, periodic):
    u, r = random((9, 6, 5)), 1 + random((9, 6, 5), seed=1) ** 2
    placed = place.put(u, (4, 6, 2))
    result = mg.iterate(douglas, placed, r, periodic, steps=4)
    assert type(result) is type(placed) and np.array_equal(mg.to_numpy(placed), u)
    np.testing.assert_allclose(
        mg.to_numpy(result), looped(douglas, u, r, periodic, steps=4), 0, 1e-13
    )


N, EYE = 11, np.eye(2)
WHOLE, AB = random((N,)) / 3, random((7, N)) + 9 * (np.arange(7) == 3)[:, None]


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((N,), lambda u, f: mg.solve_tridiagonal(WHOLE[1:], 3 + f, WHOLE[:-1], u)),
        ((N, 2), lambda u, f: mg.solve_tridiagonal(1, 0.1 * f, 1 + WHOLE, u, axis=0)),
        ((N, 2), lambda u, f: mg.matmul_tridiagonal(WHOLE[1:], WHOLE, f, u, axis=-2)),
        ((N,), lambda u, f: mg.solve_pentadiagonal(WHOLE[2:], 1, 6 + f, 1, 0.5, u)),
        ((N, 1), lambda u, f: mg.solve_pentadiagonal(0.5, 1, 6 + f, 1, 0.5, u, axis=0)),
        ((N, 2, 5), lambda u, f: mg.solve_pentadiagonal(0.5, 1, 6 + f, 1, WHOLE[2:], u, axis=0)),
        ((N, 2), lambda u, f: mg.solve_banded((3, 3), AB, u)),
        (
            (N, 2),
            lambda u, f: mg.solve_block_tridiagonal(
                EYE, mg.expm(2 * f[:, None] * f[..., None]), EYE / 9, u
            ),
        ),
        ((N, 3, 3), lambda u, f: mg.matmul(mg.expm(f / 9), u)),
    ],
)
def test_band_work_along_axis_0_reaches_the_other_slabs(slabs, shape, step):
    u, f = random(shape), random(shape, seed=1) / 2
    result = mg.iterate(step, slabs(u), f, steps=2)
    np.testing.assert_allclose(mg.to_numpy(result), looped(step, u, f, steps=2), 1e-9, 1e-13)


def test_a_tuple_whose_dtypes_change_and_fields_that_are_not_cut(place):
    def step(state, row, scale):
        x, v = state
        return x + scale["x"] * v[:, None] * row, 1j * v

    state, fields = (np.ones((7, 2), int), np.arange(7.0)), (np.array([1, 2]), {"x": 0.5})
    result = mg.iterate(step, tuple(map(place.put, state)), *fields, steps=3)
    for x, expected in zip(result, looped(step, state, *fields, steps=3), strict=True):
        assert x.dtype == complex and np.array_equal(mg.to_numpy(x), expected)
    assert np.array_equal(mg.to_numpy(mg.iterate(step, place.put(state[1][:1]), steps=0)), [0])


def test_a_named_state_with_a_time_and_fields_that_a_step_overwrites(place):
    def step(state, rate, table):
        rate *= 2
        return state._replace(u=state.u + state.t * rate, t=state.t + table.nnz)

    start, rate = namedtuple("State", "t u")(0.5, place.put(np.zeros(7))), np.arange(7.0)
    end = mg.iterate(step, start, rate, scipy.sparse.eye_array(7), steps=2)
    assert end.t == 14.5 and np.array_equal(mg.to_numpy(end.u), 31 * np.arange(7))
    assert np.array_equal(rate, np.arange(7))


def test_a_number_that_depends_on_the_slab_is_refused(slabs):
    with pytest.raises(ValueError, match="same on every slab"):
        mg.iterate(lambda x: (x[0], x[0].sum()), (slabs(np.arange(9.0)), 0.0), steps=1)


def test_each_slab_and_each_call_draws_its_own_noise(slabs):
    u, rng = slabs(np.zeros(9)), np.random.default_rng(0)
    drawn = [mg.iterate(lambda u, rng: u + rng.random(), u, rng, steps=1) for _ in range(2)]
    assert len(np.unique(mg.to_numpy(*drawn))) == 6


def test_an_error_arrives_with_its_step_and_its_traceback(place):
    def troubled_step(u):
        if u.max() > 9:
            raise KeyError("too hot")
        return mg.matmul_tridiagonal(0, 1, 0, u) + 1

    with pytest.raises(KeyError, match="too hot") as caught:
        mg.iterate(troubled_step, place.put(np.arange(8.0)), steps=9)
    text = "".join(traceback.format_exception(caught.value))
    assert "in step 3" in text and "troubled_step" in text and len(caught.value.__notes__) == 1


def test_errors_and_warnings_name_global_positions(slabs):
    a = np.tile(np.eye(2), (9, 1, 1))
    a[7, 1, 1] = 1e-20
    with pytest.warns(mg.IllConditionedWarning, match=r"matrix \(7,\)"):
        mg.iterate(mg.inv, slabs(a), steps=1)
    a[7, 1, 1] = 0
    with pytest.raises(mg.SingularMatrixError) as caught:
        mg.iterate(
            lambda u: mg.solve_tridiagonal(0, u.sum(axis=2)[..., None], 0, u), slabs(a), steps=1
        )
    assert caught.value.batch_index == (7, 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda u: None, "must return a state like the slab .* not NoneType"),
        (lambda u: u[1:], r"must return a state like the slab .*\(3, 2, 2\), not \(2, 2, 2\)"),
        (lambda u: (u,), "must return a state like"),
        (lambda u: mg.solve_tridiagonal(1, 4, 1, u[1:], axis=0), "this slab's 3 rows, not 2"),
        (lambda u: mg.solve_tridiagonal(u[1:], 4, 1, u, axis=0), "dl must have this slab's"),
        (lambda u: mg.ordered_product(u, cumulative=True), "time axis"),
        (lambda u: mg.solve_tridiagonal(1, 4, 1, u.T).T, "keep that one first"),
        (lambda u: mg.matmul_tridiagonal(1, np.ones((3, 1)), 1, u[:, 0, 0]), "keep that one first"),
        (lambda u: u / mg.norm(u[:, 0]), "one worker's rows"),
    ],
)
def test_steps_that_slabs_cannot_serve(slabs, step, message):
    with pytest.raises(ValueError, match=message):
        mg.iterate(step, slabs(np.ones((9, 2, 2))), steps=1)


def test_wrong_arguments(slabs):
    for steps in (-1, 1.5, True):
        with pytest.raises(ValueError, match="steps must be"):
            mg.iterate(abs, [1], steps=steps)
    with pytest.raises(TypeError, match="step must be a function"):
        mg.iterate([1], abs, steps=1)
    with pytest.raises(ValueError, match=r"same number of rows.* \(4,\), \(5,\)"):
        mg.iterate(abs, (slabs(np.ones(4)), np.ones(5)), steps=1)


def test_a_loop_shows_progress_and_can_be_cancelled(cluster):
    def slow(u):
        time.sleep(0.01)
        return mg.solve_tridiagonal(0, 1, 0, u)

    def cancel_once_under_way():
        seen.append(eventually(lambda: done() > before))
        cluster._workers.activity.cancel()

    def done():
        return sum(worker["totals"]["flops"] for worker in cluster.snapshot()["workers"])

    u, seen = mg.asarray(np.ones(16)), []
    before, canceller = done(), threading.Thread(target=cancel_once_under_way)
    canceller.start()
    with pytest.raises(mg.CancelledError):
        mg.iterate(slow, u, steps=10**6)
    canceller.join()
    assert seen == [True] and solves()
