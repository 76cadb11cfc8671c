import numpy as np
import pytest

from multigpu.backend.select import backend_of
from multigpu.backend.sparse_protocol import Csr, Step
from tests.sparse.matrices import is_close, scattered
from tests.support import random


@pytest.mark.parametrize(("width", "density"), [(1, 0.1), (3, 0.2), (8, 0.2), (260, 0.1), (4, 1)])
def test_a_step_of_a_recurrence(here, dtype, width, density):
    """The sizes take a GPU through its packets, its rounds of staging, and cuSPARSE."""
    a, backend = scattered((500, 200), dtype, density=density), backend_of(here.xp.empty(0))
    parts = (here.put(x) for x in (a.indptr.astype(np.int32), a.indices.astype(np.int32), a.data))
    product = backend.sparse.product(Csr(*parts, 503))
    x, (r, older) = random((503, width), dtype), random((2, 500, width), dtype, 1)
    weights, out = random(width, dtype), here.put(older.copy())
    rows = random(500, dtype, 2)
    step = Step(0.5, 3, -1, here.put(r), 2, here.put(weights), here.put(rows))
    product.advance(given := here.put(x), step, out, given[3:])
    expected = rows[:, None] * (0.5 * a @ x[:200] + 2 * r * weights) + 3 * x[3:] - older
    assert is_close(out, expected)
    out[...] = np.nan
    product.advance(given, Step(-1), out)
    assert is_close(out, -a @ x[:200])
