"""Any shape, strides, axis, broadcasting and chunks."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import multigpu as mg
from tests.batched.bands import backward_error, solver
from tests.support import eps, precise_expm, random, relative_error


def strided(draw, place, values):
    """`values` on the device, with their axes stored in any order, direction and spacing."""
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in values.shape]
    stored = place.xp.zeros([values.shape[k] * abs(steps[k]) for k in order], values.dtype)
    view = stored.transpose(*np.argsort(order).tolist())[tuple(np.s_[::step] for step in steps)]
    view[...] = place.xp.asarray(values)
    return view


def chunked(draw, place, values):
    if draw(st.integers(0, 3)) == 0:
        return values
    sizes = [draw(st.integers(max(1, size // 3), max(1, size))) for size in values.shape]
    return place.put(values, tuple(sizes))


def check_bands(draw, place, arrange, most_axes):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=most_axes))
    axis = draw(st.integers(0, len(shape) - 1))
    n = shape[axis] = draw(st.sampled_from([1, 2, 3, 8, 16, 21]))
    half, dominant = draw(st.integers(1, 2)), draw(st.booleans())
    options = {"periodic": draw(st.booleans())} if half == 1 else {}

    full, given = [], []
    for k in [*range(-half, half + 1), None]:
        own = [size if i == axis or draw(st.booleans()) else 1 for i, size in enumerate(shape)]
        values = random(own, seed=len(full)) + 20 * (k == 0) * dominant
        full.append(values)
        if k and not options.get("periodic") and draw(st.booleans()):
            values = np.take(values, range(max(-k, 0), min(n - k, n)), axis)
        given.append(arrange(draw, place, values))
    x = solver(given)(*given, axis=axis - len(shape) * draw(st.booleans()), **options)
    assert x.shape == np.broadcast_shapes(*(v.shape for v in full))
    assert backward_error(*full, x, axis=axis, **options) < 16 * eps(float)


def check_expm(draw, place, arrange):
    n = draw(st.sampled_from([1, 2, 3, 6, 11]))
    a = random((*draw(st.lists(st.integers(1, 3), max_size=3)), n, n)) / n
    assert relative_error(mg.expm(arrange(draw, place, a)), precise_expm(a)) < 10 * eps(float)


@settings(max_examples=200)
@given(st.data())
def test_bands_in_any_layout(here, data):
    check_bands(data.draw, here, strided, most_axes=7)


@settings(max_examples=20)
@given(st.data())
def test_bands_in_any_chunks(lazy, data):
    check_bands(data.draw, lazy, chunked, most_axes=2)


@settings(max_examples=40)
@given(st.data())
def test_expm_in_any_layout(here, data):
    check_expm(data.draw, here, strided)


@settings(max_examples=8)
@given(st.data())
def test_expm_in_any_chunks(lazy, data):
    check_expm(data.draw, lazy, chunked)
