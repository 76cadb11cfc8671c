import numpy as np
import pytest

import multigpu as mg
from multigpu.batched import sequences
from tests.support import eps, precise_expm, random, relative_error, wide


def running_products(a):
    out = wide(a).copy()
    for t in range(1, a.shape[-3]):
        out[..., t, :, :] = out[..., t, :, :] @ out[..., t - 1, :, :]
    return out


@pytest.mark.parametrize("cumulative", [False, True])
def test_a_trace_names_the_call_that_was_made(here, cumulative):
    a = here.put(random((5, 3, 3)))
    with mg.trace() as t:
        mg.propagate(a, cumulative=cumulative)
        mg.ordered_product(a, cumulative=cumulative)
    assert list(t.to_frame().operation) == ["propagate", "ordered_product"]


@pytest.mark.parametrize(("t", "n"), [(1, 3), (2, 1), (13, 4), (64, 3), (291, 8), (7, 40)])
def test_later_steps_act_later(here, dtype, t, n):
    a, state = random((2, 3, t, n, n), dtype) / (2 * n), random((3, n), dtype, 1)
    exponentials, limit = precise_expm(a), 4 * (t + n) * eps(dtype)
    expected, steps = running_products(exponentials), here.put(exponentials.astype(dtype))
    for function, given in ((mg.ordered_product, steps), (mg.propagate, here.put(a))):
        assert relative_error(function(given, cumulative=True), expected) < limit
        total = function(given)
        assert total.dtype == dtype and relative_error(total, expected[:, :, -1]) < limit
        assert not here.xp.shares_memory(total, given)
    states = (expected @ state[:, None, :, None])[..., 0]
    assert relative_error(mg.propagate(here.put(a), state, cumulative=True), states) < limit
    assert relative_error(mg.propagate(here.put(a), state), states[:, :, -1]) < limit


@pytest.mark.parametrize("chunks", [(1, -1, -1, -1), (2, (4, 0, 1, 6), -1, -1), (1, 3, 2, 1)])
def test_chunks_may_cut_the_sequences(lazy, chunks):
    a, state = random((3, 11, 3, 3)) / 3, random((2, 1, 3), complex)
    placed, expected = lazy.put(a, chunks), running_products(precise_expm(a))
    states = (expected @ state[:, :, None, :, None])[..., 0]
    assert relative_error(mg.ordered_product(placed), running_products(a)[:, -1]) < 1e-13
    assert relative_error(mg.propagate(placed, cumulative=True), expected) < 1e-14
    assert relative_error(mg.propagate(placed, state), states[:, :, -1]) < 1e-14
    assert relative_error(mg.propagate(placed, state, cumulative=True), states) < 1e-14
    assert relative_error(mg.propagate(a, lazy.put(state, 1)), states[:, :, -1]) < 1e-14


@pytest.mark.parametrize("cumulative", [False, True])
def test_exponentials_are_made_a_slice_at_a_time(here, monkeypatch, cumulative):
    a, sizes, exponentials = random((3, 50, 2, 2)) / 9, [], sequences.exponentials
    monkeypatch.setattr(sequences, "_SLICE_BYTES", 600)
    monkeypatch.setattr(
        sequences, "exponentials", lambda chunk, x: sizes.append(x.nbytes) or exponentials(chunk, x)
    )
    expected = running_products(precise_expm(a))[..., 0]
    x = mg.propagate(here.put(a), [1, 0], cumulative=cumulative)
    assert relative_error(x, expected if cumulative else expected[:, -1]) < 1e-14
    assert max(sizes) <= 600 and sum(sizes) == a.nbytes


def test_nan_reaches_only_the_later_products_of_its_sequence(place):
    a = np.zeros((2, 9, 2, 2))
    a[1, 5, 0, 1] = np.nan
    x = mg.to_numpy(mg.propagate(place.put(a, (1, 4, 2, 2)), cumulative=True))
    assert np.isnan(x[1, 5:]).all() and (x[0] == np.eye(2)).all() and (x[1, :5] == np.eye(2)).all()


def test_no_steps_and_no_sequences(place):
    a = place.put(np.empty((2, 0, 3, 3)))
    assert np.array_equal(mg.to_numpy(mg.ordered_product(a)), [np.eye(3)] * 2)
    assert np.array_equal(mg.to_numpy(mg.propagate(a, [1, 2, 3])), [[1, 2, 3]] * 2)
    assert mg.to_numpy(mg.propagate(a, [1, 2, 3], cumulative=True)).shape == (2, 0, 3)
    assert mg.to_numpy(mg.propagate(place.put(np.empty((0, 4, 3, 3))))).shape == (0, 3, 3)


@pytest.mark.parametrize(
    ("a", "state"),
    [((3, 3), None), ((2, 3, 4), None), ((2, 3, 3), (2,)), ((2, 3, 3), ()), ((4, 2, 3, 3), (5, 3))],
)
def test_wrong_shapes(a, state):
    with pytest.raises(ValueError, match="must have shape"):
        mg.propagate(np.ones(a), None if state is None else np.ones(state))
