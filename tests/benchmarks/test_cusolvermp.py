import numpy as np
import pytest

from benchmarks.cusolvermp import Share, join_vector
from benchmarks.scaling import gpu_counts

GRIDS = [(1, 1), (1, 3), (3, 1), (2, 2), (2, 3)]
SIZES = [(24, 4), (23, 4), (7, 5)]


def owners(n, block, count):
    return np.arange(n) // block % count


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("n", "block"), SIZES)
def test_a_rank_builds_its_block_cyclic_tiles_in_column_major_order(grid, n, block):
    a, (p, q) = np.arange(n * n, dtype=float).reshape(n, n), grid
    for rank, (column, row) in enumerate(np.ndindex(q, p)):
        local = Share(n, block, grid, rank).build(lambda i, j: a[slice(*i), slice(*j)], np)
        assert local.flags.f_contiguous
        assert np.array_equal(
            local, a[owners(n, block, p) == row][:, owners(n, block, q) == column]
        )


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("n", "block"), SIZES)
def test_a_solution_is_read_from_the_first_column_of_ranks(grid, n, block):
    x, (p, q) = np.arange(1.0, n + 1), grid
    parts = [x[owners(n, block, p) == row] * (column == 0) for column, row in np.ndindex(q, p)]
    assert np.array_equal(join_vector(parts, n, block, grid), x)


def test_scaling_doubles_the_gpus_and_ends_with_all_of_them():
    assert gpu_counts(None, None, 1) == [1]
    assert gpu_counts(None, None, 6) == [1, 2, 4, 6]
    assert gpu_counts(None, (2, 2), 8) == [1, 4]
    assert gpu_counts([8, 2], (2, 4), 8) == [2, 8]


@pytest.mark.parametrize(
    ("asked", "grid", "gpus", "message"),
    [
        (None, None, 0, "no GPU"),
        ([1, 2], None, 1, "2 workers need as many GPUs"),
        (None, (2, 2), 2, "4 workers need as many GPUs"),
        ([1, 2], (2, 2), 4, "needs 4 among --gpus"),
    ],
)
def test_scaling_refuses_what_the_gpus_cannot_show(asked, grid, gpus, message):
    with pytest.raises(ValueError, match=message):
        gpu_counts(asked, grid, gpus)
