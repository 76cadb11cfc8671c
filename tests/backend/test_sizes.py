"""Both backends measure columns alike, even where an overflow has left NaN."""

import numpy as np
import pytest
import scipy.sparse

import multigpu as mg
from multigpu.backend.select import backend_of


def test_the_largest_entry_is_infinite_beside_nan(here, dtype):
    a = np.full((200, 4), -2, dtype)
    a[:, 0], a[150, 1], a[7, 2] = np.nan, np.nan, -np.inf
    placed = here.put(a)
    assert backend_of(placed).sizes(placed)[2].tolist() == [np.inf, np.inf, np.inf, 2]


@pytest.mark.parametrize("method", ["cg", "gmres", "bicgstab", "minres", "lsmr"])
def test_a_complex_solution_that_overflows_to_nan_is_refused(place, method):
    a = scipy.sparse.diags_array(np.arange(1, 7) * 1e-300, dtype=complex, format="csr")
    with pytest.raises(mg.ConvergenceError, match="overflows"):
        mg.sparse.solve(a, place.put(np.full(6, 1e300 + 1e300j)), method=method)
