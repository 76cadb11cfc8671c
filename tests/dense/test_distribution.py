"""The index arithmetic of ownership, and moving entries between any two tilings."""

import dask.array as da
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from multigpu.backend.protocol import LOWER, STRICTLY_UPPER, WHOLE
from multigpu.dense.blas.combination import combine
from multigpu.dense.context import Context, Result
from multigpu.dense.cost import Cost
from multigpu.dense.matrix.distribution import Axis
from multigpu.dense.matrix.redistribution import Term
from multigpu.dense.run import Output
from tests.conftest import on_threads
from tests.support import random, transposed


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 4))
def test_a_cyclic_axis_is_scalapack_s(size, block, parts):
    axis, index = Axis.cyclic(size, block, parts), np.arange(size)
    owners, local = index // block % parts, index // (block * parts) * block + index % block
    assert np.array_equal(axis.locate(index), (owners, local))
    for part in range(parts):
        assert np.array_equal(axis.indices(part), index[owners == part])
        counts = [axis.local(i, part) for i in range(size + 1)]
        assert counts == [0, *np.cumsum(owners == part)]


_SIDE = st.integers(1, 14)


@settings(max_examples=40)
@given(
    st.sampled_from([(1, 3), (2, 2), (3, 1)]),
    st.tuples(_SIDE, _SIDE),
    st.tuples(_SIDE, _SIDE),
    st.tuples(st.integers(-5, 5), st.integers(-5, 5)),
    st.sampled_from("NTC"),
    st.sampled_from([WHOLE, LOWER, STRICTLY_UPPER]),
)
def test_a_term_lands_where_it_should(grid, shape, chunks, at, trans, band):
    a, size = random(shape, complex), (11, 9)
    canvas, term = np.zeros((60, 60), complex), 2 * transposed(a, trans)
    canvas[20 + at[0] :, 20 + at[1] :][: len(term), : term.shape[1]] = term
    offset = np.subtract.outer(*map(np.arange, size))
    expected = canvas[20:31, 20:29] * ((band.low <= offset) & (offset <= band.high))

    def placed(grid, a):
        return Output([combine(grid, size, Term(a, 2, at, trans, band))])

    # So small a capacity cuts the messages into several rounds.
    with on_threads(grid, capacity=16 * 16 * 12):
        context = Context.of(x := da.from_array(a, chunks), block=3)
        (out,) = context.run("test", placed, x, cost=Cost(size, 1, 0), results=[Result(size)])[0]
    assert np.array_equal(out.compute(), expected)
